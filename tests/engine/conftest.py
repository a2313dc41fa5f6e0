import pytest
import torch


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()
    with torch.no_grad():
        yield

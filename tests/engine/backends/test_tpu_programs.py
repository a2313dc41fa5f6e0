"""What the real libtpu makes of the very programs that the engine hands to PJRT. No chip is needed."""

import re
import subprocess
import sys

import pytest

from benchmarks.tpu_cost import models, programs, schedule
from benchmarks.tpu_cost.op_cost import CHIPS
from benchmarks.tpu_cost.programs import Request
from tests.support.driving import ROOT, tpuchat_json
from tests.tpu_sim import HAS_LIBTPU

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_LIBTPU, reason="libtpu is not installed")]
FIXTURES = ROOT / "tests/fixtures"


def longest_sort(compiled):
    sorted_shapes = re.findall(r"= \(?\w+\[([\d,]+)\][^=]* sort\(", compiled.hlo)
    return max(int(size) for shape in sorted_shapes for size in shape.split(","))


def test_a_decode_step_reads_little_more_than_it_must_and_updates_the_cache_in_place(tpu):
    dense, experts = (str(FIXTURES / name) for name in ("qwen3-0.6b", "qwen3-30b-a3b"))
    cases = [  # With the chip, and the model's KV heads.
        (Request(dense, context=32768, span=1024, layers=2), "v5e", 8),
        (Request(dense, context=32768, span=32768, layers=2), "v6e", 8),
        (Request(experts, context=4096, span=1024, layers=2), "v6e", 4),
    ]
    plain = Request(dense, context=32768, span=1024, layers=2, path="plain")
    *captured, plain_program = programs.capture(tpu, [*(request for request, *_ in cases), plain])

    def bytes_over_roofline(request, compiled, chip):
        estimate = schedule.estimate(compiled.hlo, CHIPS[chip])
        assert not estimate.unmodelled
        return estimate.hbm_bytes - models.roofline_bytes(models.on_meta_device(request.model, 2), request.span)

    for (request, chip, kv_heads), program in zip(cases, captured, strict=True):
        compiled = programs.compile_for_chip(tpu, program, chip)
        assert compiled.aliased_bytes == 2 * 2 * kv_heads * request.context * 128 * 2
        # Whatever the depth, libtpu may keep one buffer in its fast memory, and then has to write all of that back.
        one_buffer = kv_heads * request.span * 128 * 2
        assert 0 <= bytes_over_roofline(request, compiled, chip) <= one_buffer + 4e6
        assert longest_sort(compiled) <= 20 * 128  # The likeliest rows, of a vocabulary of 151,936.

    # The same counts tell the plain path apart, so they can fail.
    compiled = programs.compile_for_chip(tpu, plain_program, "v6e")
    assert compiled.aliased_bytes == 0
    assert bytes_over_roofline(plain, compiled, "v6e") > 400e6


def test_the_planner_agrees_with_libtpu_on_a_full_size_model(tpu):
    model = str(FIXTURES / "qwen3-8b")
    [prefill] = programs.capture(tpu, [Request(model, context=32768, span=32768, tokens=512)])  # The largest program.
    fitting, too_small, plain = (
        tpuchat_json("plan", model, "--tp", 1, "--context", 32768, *flags)
        for flags in (["--chip", "v6e"], ["--chip", "v5e"], ["--chip", "v6e", "--fast-path", "off"])
    )
    compiled = programs.compile_for_chip(tpu, prefill, "v6e")
    assert compiled.aliased_bytes == fitting["cache_bytes_per_rank"][0]
    assert plain["needed_bytes"] - fitting["needed_bytes"] == fitting["cache_bytes_per_rank"][0]
    output_layer = 151936 * 4096 * 2  # It is on the chip, though prefill does not take it.
    assert compiled.peak_bytes <= fitting["needed_bytes"] <= 1.1 * (compiled.peak_bytes + output_layer)
    assert (fitting["fits"], too_small["fits"]) == (True, False)
    with pytest.raises(programs.Refused, match=r"(?i)hbm"):
        programs.compile_for_chip(tpu, prefill, "v5e")


def test_the_benchmark_reports_estimates_for_tpuchat_and_the_guide(tpu, saved):
    command = [sys.executable, "-m", "benchmarks.tpu_cost", saved("gemma3"), "--context", "256", "--chip", "v5e"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"(.*) on v5e, context 256", printed) == ["tpuchat", "generate() with a static cache"]
    assert len(re.findall(r"256 tokens in use: an estimated [\d.]+ ms a token, [\d.]+x the roofline", printed)) == 2

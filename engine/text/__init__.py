"""Text into tokens and tokens into text. Nothing here touches the device."""

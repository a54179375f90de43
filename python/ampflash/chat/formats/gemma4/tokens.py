"""Gemma-4's special tokens."""

from ampflash.chat.segments import Marker

BOS = Marker("<bos>")
TURN, END_TURN = Marker("<|turn>"), Marker("<turn|>")
THINK = Marker("<|think|>")
CHANNEL, END_CHANNEL = Marker("<|channel>"), Marker("<channel|>")
TOOL, END_TOOL = Marker("<|tool>"), Marker("<tool|>")
CALL, END_CALL = Marker("<|tool_call>"), Marker("<tool_call|>")
RESULT, END_RESULT = Marker("<|tool_response>"), Marker("<tool_response|>")
QUOTE = Marker('<|"|>')
IMAGE = Marker("<|image|>")

THOUGHT = "thought\n"  # not a special token: the text after CHANNEL that marks a block as reasoning

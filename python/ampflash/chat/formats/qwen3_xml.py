"""The chat format of Qwen3.5 and Qwen3-Coder. Its tool calls are XML, which ampflash does not parse.

It uses the same <tool_call> tokens as Qwen3's JSON calls, so only the template tells the two formats apart.
"""

import re

from ampflash.chat.formats import qwen3
from ampflash.chat.markup import ChatFormat, Markup

FORMAT = ChatFormat(template_signature=re.compile(r"(?s)<function=.*<parameter="), markup=Markup(qwen3.REASONING))

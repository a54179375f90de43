"""The chat format of Qwen3.5 and Qwen3-Coder. Its tool calls are XML, which ampflash does not parse.

The XML stands between the same <tool_call> tokens as Qwen3's JSON calls. This format is recognised by its template so
that those calls are not parsed as JSON.
"""

import re

from ampflash.chat.formats import qwen3
from ampflash.chat.markup import ChatFormat, Markup

FORMAT = ChatFormat(template_signature=re.compile(r"(?s)<function=.*<parameter="), markup=Markup(qwen3.REASONING))

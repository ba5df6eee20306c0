"""Ask server.py's model a question: `python chat.py QUESTION`. Nothing here knows of aiokt."""

import sys

from openai import OpenAI

if len(sys.argv) != 2:
    sys.exit(__doc__)

client = OpenAI()  # it reads OPENAI_BASE_URL and OPENAI_API_KEY
model = client.models.list().data[0].id
messages = [{"role": "user", "content": sys.argv[1]}]
with client.chat.completions.create(model=model, messages=messages, temperature=0, stream=True) as chunks:
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

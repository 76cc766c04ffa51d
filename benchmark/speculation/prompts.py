"""Short prompts for any language model. Every other one invites copying, which is all that n-grams can foresee."""

_TOPICS = (
    "why the sky is blue",
    "how a bicycle stays upright",
    "what a hash table is",
    "how bread rises",
    "why the seasons change",
    "how vaccines work",
    "what inflation is",
    "how a relay race is run",
)
_CODE = (
    "def area(width, height):\n",
    "class Point:\n    def __init__(self, x, y):\n",
    "def fibonacci(number):\n",
    'users = [{"name": "Ada", "age": 36},',
    "SELECT orders.id, orders.total,",
    '<ul>\n  <li><a href="/home">Home</a></li>\n',
    "for (int row = 0; row < rows; row++) {\n",
    "1 x 7 = 7\n2 x 7 = 14\n",
)
PROMPTS = tuple(
    prompt
    for topic, code in zip(_TOPICS, _CODE, strict=True)
    for prompt in (f"Question: Explain {topic}.\nAnswer:", code)
)

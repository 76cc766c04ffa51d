"""Words of one token each. Prompts are text, as routers refuse token ids, and such words fix their lengths."""

from baton.models.loader.source import locate
from baton.server.text.files import read_text_files
from baton.server.text.tokenizer import HfTokenizer
from baton.utils.errors import StartupError

_COMMON = """
about after again air all also always and any are area around back because been before being best between big book both
business but call came can car case change child city come company could country day did different does down during each
early end even every eye face fact family far feel few find first food for form found four free friend from game get
give good great group hand has have head help here high home house how idea important into job just keep kind know land
large last later law leave life light like line little live long look made make man many may mean might money more most
move much music must name need never new next night not now number off office often old one only open order other our
out over own paper part people place plan play point power problem program public put question read real right room run
said same say school see set should show side small some start state still story study such system take tell than that
the their them then there these they thing think this those three through time too turn two under use very want was
water way week well were what when where which while who why will with word work world would year you young
"""
_IDS_TRIED = 16_384


def load_words(tokenizer: str | None) -> list[str]:
    """With no tokenizer, words so common that the usual vocabularies have each as one token."""
    if tokenizer is None:
        return _COMMON.split()
    loaded = _load(tokenizer)
    texts = [loaded.decode([token]) for token in range(min(loaded.size, _IDS_TRIED))]
    candidates = sorted({word for word in map(str.strip, texts) if word.isascii() and word.isalnum()})
    # A word may be one token at the start of a text and two after a space, or the other way round.
    pairs = loaded.encode([f"{word} {word}" for word in candidates], add_special_tokens=False)
    if words := [word for word, pair in zip(candidates, pairs, strict=True) if len(pair) == 2]:
        return words
    raise StartupError(f"The tokenizer of {tokenizer} has no word that is one token; leave out --tokenizer.")


def _load(name: str) -> HfTokenizer:
    try:
        return HfTokenizer(read_text_files(locate(name, weights=False)).tokenizer_json)
    except Exception as error:  # tokenizers raises nothing narrower
        reason = str(error).partition("\n")[0].partition("; ")[0]  # without the remedy, which names a server's flags
        raise StartupError(f"Cannot read the tokenizer of {name} ({reason}); check --tokenizer.") from None

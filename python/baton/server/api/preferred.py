"""--preferred-sampling-params: `/generate`'s sampling parameters, as defaults for every route."""

from baton.errors import RequestError, StartupError
from baton.server.api.sampling import NativeSampling
from baton.server.api.schema import Json, decode_object, parse
from baton.server.card import ModelCard
from baton.server.checks import check_params, check_stop_strings

_FLAG = "--preferred-sampling-params"
_FOR_REQUESTS_ALONE = {"n", "json_schema", "regex", "ebnf"}


def read_preferred(text: str, card: ModelCard) -> Json:
    """Finds now what would otherwise get every request refused."""
    try:
        fields = decode_object(text.encode(errors="replace"), "Its value")
        sampling = parse(NativeSampling, fields)
        if unfit := sorted(sampling.model_fields_set & _FOR_REQUESTS_ALONE):
            raise RequestError(f"{unfit[0]} can only be set by a request.")
        check_params(sampling.params(card, default_limit=card.context_length), card)
        check_stop_strings(sampling.stop_strings(), card)
    except RequestError as error:
        raise StartupError(f"{_FLAG} cannot be used. {error.message}") from None
    return fields

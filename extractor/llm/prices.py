"""Token estimates, and list prices from genai-prices."""

import functools
import math

from extractor.errors import SetupError

# How far a provider's count of input tokens may be above our estimate.
ESTIMATE_MARGIN = 1.3
# What a request costs in a batch, as a share of its price without caching.
BATCH_SHARE = 0.5


def estimate_tokens(text: str) -> int:
    # Bytes are counted, since scripts other than Latin take more tokens for each character.
    return math.ceil(len(text.encode(errors="replace")) / 3.8)


def price(model: str, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float | None:
    """US dollars, or None when the model has no known price."""
    provider, _, name = model.partition(":")
    if provider in ("local", "verbatim", "ollama"):
        return 0.0
    if not name or not _is_listed(provider, name):
        return None
    from genai_prices import Usage, calc_price

    usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_read_tokens=cached_tokens)
    return float(calc_price(usage, name, provider_id=provider).total_price)


def most_it_could_cost(model: str, estimated_input: int, output_limit: int) -> float:
    most = price(model, int(estimated_input * ESTIMATE_MARGIN), output_limit)
    if most is None:
        raise SetupError(f"No price is known for {model}, so a cost cap cannot be kept.")
    return most


@functools.cache
def _is_listed(provider: str, name: str) -> bool:
    from genai_prices import Usage, calc_price

    try:
        calc_price(Usage(), name, provider_id=provider)
    except LookupError:
        return False
    return True

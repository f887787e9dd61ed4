"""What the calls of one materialization cost, and whether more may start."""

import msgspec

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import StateDirectory, read_cache, write_json
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.models.prices import has_prices


class CostTotals(msgspec.Struct):
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0
    cached_tokens: int = 0  # of the input tokens

    def __add__(self, other: CostTotals) -> CostTotals:
        return CostTotals(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)))

    @classmethod
    def from_response(cls, response: ModelResponse) -> CostTotals:
        return cls(1, response.input_tokens, response.output_tokens, response.usd or 0, response.cached_tokens)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


def subtract_cost(settings: Settings, cost: CostTotals) -> Settings:
    """Return `settings` with lower caps. They are for a whole materialization, whose earlier steps spent `cost`."""
    caps = {"budget_tokens": (settings.budget_tokens, cost.tokens), "budget_usd": (settings.budget_usd, cost.usd)}
    return settings.model_copy(
        update={name: max(0, cap - used) for name, (cap, used) in caps.items() if cap is not None}
    )


class Budget:
    """One shard's equal share of the caps, so that they hold for the run as a whole."""

    def __init__(self, settings: Settings) -> None:
        self.by_purpose: dict[str, CostTotals] = {}
        self.by_teacher: dict[int, CostTotals] = {}  # by `ModelRequest.teacher`, so with the judging of its answers
        self._total = CostTotals()
        self._cap_tokens, self._cap_usd = settings.budget_tokens, settings.budget_usd
        self._shard_count = settings.shard_count
        self.has_cap = settings.has_budget
        for endpoint in [*settings.teachers, *settings.auxiliary_models.values()]:
            if self._cap_usd is not None and not has_prices(endpoint):
                raise ConfigurationError(
                    f"budget_usd needs price_input and price_output for {endpoint.model_id}, in USD per million "
                    "tokens: the price list does not know this model."
                )

    def charge(self, request: ModelRequest, response: ModelResponse) -> None:
        cost = CostTotals.from_response(response)
        self._total += cost
        self.by_purpose[request.purpose] = self.by_purpose.get(request.purpose, CostTotals()) + cost
        self.by_teacher[request.teacher] = self.by_teacher.get(request.teacher, CostTotals()) + cost

    def get_used_fraction(self) -> float:
        """Return the spent fraction of the nearest cap: 1 or more at the cap, and 0 without one."""
        caps = ((self._total.tokens, self._cap_tokens), (self._total.usd, self._cap_usd))
        fractions = [spent * self._shard_count / cap if cap else 1 for spent, cap in caps if cap is not None]
        return max(fractions, default=0)


def save_cost(settings: Settings, spent: CostTotals) -> None:
    """Pass `spent` on to the next step that calls a model, because the caps are for a whole materialization."""
    if settings.has_budget:
        write_json(StateDirectory(settings.state_dir).agent_spend, spent)


def take_cost(settings: Settings) -> CostTotals:
    """Return and delete what `save_cost` stored."""
    path = StateDirectory(settings.state_dir).agent_spend
    spent = read_cache(path, CostTotals) or CostTotals()
    path.unlink(missing_ok=True)
    return spent

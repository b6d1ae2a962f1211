"""Limits the work spent on one message's attachments. Exceeding the remaining budget raises OverBudgetError."""

from io import BytesIO

# The unit is one byte read or decompressed. One iteration of a Python loop takes about as long as this many units.
STEP_COST = 400
_BASE_BUDGET, _BUDGET_PER_BYTE, _MAX_BUDGET = 300_000, 3, 100_000_000


class OverBudgetError(Exception):
    pass


class Budget:
    def __init__(self, amount: int) -> None:
        self.remaining = amount

    @classmethod
    def from_message_size(cls, size: int) -> Budget:
        """Return a budget that grows with `size`, not with the decompressed size, so small messages stay cheap."""
        return cls(min(_BASE_BUDGET + _BUDGET_PER_BYTE * size, _MAX_BUDGET))

    def record_cost(self, amount: int) -> None:
        """Deduct `amount` for completed work without raising, so that its result is kept even if the budget ends."""
        self.remaining = max(self.remaining - amount, 0)

    def consume(self, amount: int) -> None:
        """Deduct `amount`, or raise OverBudgetError and deduct nothing, so smaller attachments can still be read."""
        if amount > self.remaining:
            raise OverBudgetError
        self.remaining -= amount


class MeteredFile(BytesIO):
    """Charges `budget` for each read, which stops a library that a crafted file has put in an infinite loop."""

    def __init__(self, data: bytes, budget: Budget) -> None:
        super().__init__(data)
        self.budget = budget

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self.budget.consume(len(data) + STEP_COST)
        return data

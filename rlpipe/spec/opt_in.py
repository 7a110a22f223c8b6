"""What a class may promise about its own code, for the sake of speed."""

from typing import Any, ClassVar


class OptIn:
    """A subclass may add any code, so it does not inherit the promise."""

    traceable: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.traceable = vars(cls).get("traceable", False)

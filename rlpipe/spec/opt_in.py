"""What a class may promise about its own code, for the sake of speed."""

from typing import Any, ClassVar


class OptIn:
    """A subclass may add any code, so it inherits neither promise."""

    traceable: ClassVar[bool] = False
    sliceable: ClassVar[bool | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.traceable, cls.sliceable = vars(cls).get("traceable", False), vars(cls).get("sliceable")

"""The `traceable` attribute, with which a class promises that its code can be recorded and replayed for speed."""

from typing import Any, ClassVar


class OptIn:
    """Keeps subclasses from inheriting `traceable`, since a subclass may add code that breaks the promise."""

    traceable: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.traceable = vars(cls).get("traceable", False)

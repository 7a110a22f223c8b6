"""What the numbers of an imported table mean. Two tables can have equal spaces and still mean different things."""

from pydantic import BaseModel, ConfigDict

SAME_COLUMNS = "Import both tables with the same column names in the same order, and with the same choices in each."
_MOST_SHOWN = 12


class Columns(BaseModel):
    """The names that a table gave to the entries of its observations and actions, and to their discrete values."""

    model_config = ConfigDict(frozen=True)

    observation: tuple[str, ...] = ()
    action: tuple[str, ...] = ()
    reward: str = ""
    # For each discrete column, what the table calls each of its values, from the lowest number to the highest.
    choices: dict[str, tuple[str, ...]] = {}
    categories: dict[str, tuple[str, ...]] = {}

    def conflict(self, other: "Columns | None") -> str | None:
        """Why a policy that learnt from this table would misread `other`, or None.

        Lists of different lengths are not compared, since the spaces then differ too.
        """
        theirs = other._lists() if other else {}
        for what, ours in self._lists().items():
            found = theirs.get(what, ())
            if len(found) == len(ours) and _plain(found) != _plain(ours):
                return f"its {what} are {_listed(found)}, and the policy's are {_listed(ours)}"
        return None

    def _lists(self) -> dict[str, tuple[str, ...]]:
        values = {
            f"values of {name.casefold().strip()}": each for name, each in (self.choices | self.categories).items()
        }
        return {"observation's columns": self.observation, "action's columns": self.action} | values


def _plain(names: tuple[str, ...]) -> list[str]:
    return ["".join(name.casefold().split()) for name in names]


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + ", ..." * (len(names) > _MOST_SHOWN)

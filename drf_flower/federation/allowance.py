"""How many distinct trees and evaluations a guarded site has given out, over all runs."""

from collections.abc import Callable, Sequence

import msgspec

from drf_flower.federation.policy import SitePolicy, is_pseudonym
from drf_flower.federation.protocol import Refused
from drf_flower.seeds import derive_seed

# Each choice of settings counts as this many trees or more, since each is a new question.
LEAST_TREES_CHARGED = 25
_RENEWAL = "until its operator calls SitePolicy.renew_allowance()"


class _Account(msgspec.Struct, forbid_unknown_fields=True):
    trees: dict[str, int] = {}  # by a keyed hash of the rows and settings: the largest forest
    evaluations: dict[str, str] = {}  # by a keyed hash of the rows and model: the noised answer


class _Accounts(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    accounts: dict[str, _Account]


class Allowance:
    """What is left under `policy` to the `site` of this name, for its table of these `columns`.

    Nothing that a coordinator chooses, and no change to the rows, opens another account.
    """

    def __init__(self, policy: SitePolicy, site: str, columns: Sequence[str]) -> None:
        self._policy = policy
        # A pseudonym follows the rows, so unnamed sites share an account.
        self._key = f"{'' if is_pseudonym(site) else site}/{derive_seed(*sorted(columns)):016x}"

    def _read(self) -> tuple[_Accounts, _Account]:
        stored, accounts = self._policy.read_allowance(), _Accounts(1, {})
        try:
            if stored is not None:
                accounts = msgspec.json.decode(stored, type=_Accounts)
        except (ValueError, RecursionError):
            raise Refused(f"its allowance.json is damaged, and stops it {_RENEWAL}") from None
        if accounts.version != 1:
            raise Refused("its allowance.json is from a later release")
        return accounts, accounts.accounts.setdefault(self._key, _Account())

    def take_trees(self, recipe: str, n_trees: int) -> None:
        """Record that the first `n_trees` trees of `recipe` leave, or raise Refused."""
        most = self._policy.max_trees
        with self._policy.allowance_lock():
            accounts, account = self._read()
            if n_trees <= account.trees.get(recipe, 0):
                return
            before = sum(account.trees.values())
            account.trees[recipe] = max(n_trees, min(LEAST_TREES_CHARGED, most))
            if sum(account.trees.values()) > most:
                raise Refused(
                    f"it has given {before:,} of its {most:,} distinct trees (max_trees), "
                    f"and gives no more than that {_RENEWAL}"
                )
            self._policy.write_allowance(msgspec.json.encode(accounts))

    def evaluation(self, question: str, draw: Callable[[], str]) -> str:
        """The noised answer to `question`: the stored one, or else a new `draw`, or Refused."""
        most = self._policy.max_evaluations
        with self._policy.allowance_lock():
            accounts, account = self._read()
            if question not in account.evaluations:
                if len(account.evaluations) >= most:
                    raise Refused(
                        f"it has used its {most} evaluations (max_evaluations), "
                        f"and scores no other model {_RENEWAL}"
                    )
                account.evaluations[question] = draw()
                self._policy.write_allowance(msgspec.json.encode(accounts))
            return account.evaluations[question]

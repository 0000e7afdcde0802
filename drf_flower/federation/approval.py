"""A site's approval of a study: what it then answers, and the record that holds it to that.

An approval covers one study, on one version of the site's rows, along one transcript. The site
stores each step's transcript hash before it replies. Asked again along the same transcript it gives
the same answers, which is how a run resumes, and it refuses any other. Its folder holds:

    approval.json   the study's fingerprint, a hash of the rows, and the key for secure sums
    people          a keyed hash of each person, to tell how many changed by the next approval
    steps/N         the transcript's hash after step N
    steps/N.reply   a noised reply, which must never be drawn twice
"""

import dataclasses
import hashlib
import os
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import safetensors.numpy
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from filelock import BaseFileLock, FileLock

from drf_flower.atomic import write_lastingly
from drf_flower.compiled import Array
from drf_flower.federation import identity, secure_sums
from drf_flower.federation.method import Method
from drf_flower.federation.people import count_changed, digests_of_people
from drf_flower.federation.policy import SitePolicy
from drf_flower.federation.protocol import Ask, Describe, Finish, Refused, SumKey
from drf_flower.federation.site_table import SiteTable
from drf_flower.federation.summing import require_enough_sites
from drf_flower.keys import read_key, spell_public_key
from drf_flower.packet import Packet, from_tensors, to_tensors
from drf_flower.privacy.sample import PublicTable
from drf_flower.study import Study
from drf_flower.table.reading import fold

APPROVE_AGAIN = "Its operator must approve the study again"


def policy_for(study: Study, policy: SitePolicy) -> SitePolicy:
    """The rules of a site that has this `policy` of its own, while it takes part in `study`."""
    assert study.schema
    if policy.leaf_floor > study.leaf_floor and not study.privacy:
        raise ValueError(
            f"this site wants {policy.leaf_floor} people behind each leaf, "
            f"but the study's leaf_floor is {study.leaf_floor}"
        )
    return dataclasses.replace(
        policy,
        leaf_floor=study.leaf_floor,
        allow=study.methods,
        keep_columns=study.schema.names,  # people chose them, so nothing is guessed
        schema=study.schema,
    )


class _Record(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    time: datetime
    site: str
    site_key: str
    study: str  # its fingerprint
    rows: bytes  # their hash, which their order changes too
    columns: list[str]  # that the file `people` covers
    private_key: bytes
    signature: bytes


class Approval:
    """One stored approval of `study`, in `folder`. `secret` decides the site's samples."""

    def __init__(self, study: Study, folder: Path, record: _Record, secret: bytes) -> None:
        assert study.consortium
        self.study, self.folder, self.secret = study, folder, secret
        self.private_key, self._consortium = record.private_key, study.consortium
        self.sum_key = SumKey(secure_sums.public_key(record.private_key), record.signature)

    @property
    def ended(self) -> bool:
        """Whether its run finished, or the coordinator left the transcript."""
        return (self.folder / "ended").exists()

    def end(self) -> None:
        """Note that only repeats can follow, so that approving again starts a new approval."""
        (self.folder / "ended").touch()

    def check(self, ask: Ask[Any], method: Method) -> None:
        """Refuse `ask` unless it is what the study, whose `method` this is, asks at that step."""
        study, request = self.study, ask.request
        if ask.run != study.fingerprint:
            raise Refused(f"it has approved only the study {study.fingerprint}")
        terms = ask.seed, ask.evaluating, ask.privacy, ask.honest_sites
        fits = terms == (study.seed, study.evaluate, study.privacy, study.honest_sites)
        if isinstance(request, Describe):
            fits &= ask.round == 1 and ask.schema in (None, study.schema)
            fits &= (request.task, request.methods) == (study.task.name, study.methods)
        elif isinstance(request, Finish):
            fits &= ask.round > 2 and request.forest.schema == study.schema
            fits &= request.alone == ((study.n_trees, study.tree) if study.evaluate else None)
        else:
            fits &= (ask.method, ask.schema) == (method.name, study.schema)
            fits = fits and method.is_in_study(study, ask.round - 2, request)
        if not fits:
            raise Refused("the request is no step of the study that it approved")

    def check_keys(self, keys: dict[str, SumKey]) -> None:
        """Refuse `keys` for sums unless every site of the study, and no other, signed one."""
        listed, digest = self._consortium.sites, self.study.digest
        if keys.keys() != listed.keys():
            raise Refused("a sum must hold every site of the study, and no other")
        for site, signed in keys.items():
            if not identity.is_signed(listed[site], digest, site, signed.key, signed.signature):
                raise Refused(f"the key given for site {site} is not signed by that site")
        if not self.study.few_or_uneven_sites:
            require_enough_sites(keys)

    def admit(self, step: int, transcript: bytes) -> None:
        """Store the `transcript` hash of this `step`, or refuse it if another is stored."""
        path = self.folder / "steps" / str(step)
        with FileLock(self.folder / "lock"):
            if not path.exists():
                write_lastingly(path, transcript)
            if path.read_bytes() != transcript:
                self.end()
                raise Refused(
                    f"it has answered another request at step {step} of this study, as happens "
                    f"once any site approves anew. {APPROVE_AGAIN}"
                )

    def kept(self, step: int) -> Packet | None:
        """What `keep` stored for this `step`, if anything."""
        path = self.folder / "steps" / f"{step}.reply"
        return from_tensors(safetensors.numpy.load(path.read_bytes())) if path.exists() else None

    def keep(self, step: int, reply: Packet) -> None:
        """Store the noised `reply` of this `step`, while `drawing_noise`."""
        data = safetensors.numpy.save(to_tensors(reply))
        write_lastingly(self.folder / "steps" / f"{step}.reply", data)

    def drawing_noise(self) -> BaseFileLock:
        """To hold from `kept` to `keep`, so that one process alone charges and draws for a step."""
        return FileLock(self.folder / "noise.lock")


class Approvals:
    """What a site has approved before, and the way to approve `study` on the rows that it has now.

    Args:
        study: It must list the site's key.
        key: The file of the site's private key.
        X: The site's rows, which must fit the study.
        y: Their targets.
        policy: The site's own. Its folder keeps the approvals.

    Attributes:
        name: What the study calls the site.
        policy: The site's rules in the study.
        n_rows: How many rows it has.
        n_people: How many people they are of.
    """

    def __init__(
        self, study: Study, key: str | os.PathLike[str], X: Any, y: Any, policy: SitePolicy
    ) -> None:
        if not (study.consortium and study.schema):
            raise ValueError("the study lists no sites: draft one with `drf-flower study`")
        if policy.folder is None:
            raise ValueError("a site in a study needs a folder for its approvals")
        self.study, self._schema, self._key = study, study.schema, read_key(key)
        self._public_key = spell_public_key(self._key.public_key())
        names = {listed: site for site, listed in study.consortium.sites.items()}
        if self._public_key not in names:
            raise ValueError(f"the study does not list the key {key} for any site")
        self.name, self.policy = names[self._public_key], policy_for(study, policy)
        values, targets, self._people = self._encode(X, y)
        self._rows = values, targets
        self.n_rows = len(X)
        self.n_people = len(X) if self._people is None else int(self._people.max(initial=-1)) + 1

    def _encode(self, X: Any, y: Any) -> tuple[Array, Array, Array | None]:
        """The values, targets and people."""
        if self.study.privacy:  # no cell may cause an error, nor may a table without rows
            values, labels, people = PublicTable(X, y, self._schema, self.study.group).encoded
            named = slice(None) if people is None else people >= 0
            return values[named], labels[named], None if people is None else people[named]
        if not len(X):
            return np.empty((0, len(self._schema.columns))), np.empty(0), None
        table = SiteTable(self.name, X, y, SitePolicy.open(), self.study.group)
        return *table.encode(self._schema), table.people

    @cached_property
    def _rows_hash(self) -> bytes:
        digest = hashlib.sha256()
        for array in (*self._rows, *(() if self._people is None else (self._people,))):
            digest.update(np.ascontiguousarray(array, np.float64).data)
        return digest.digest()

    def _digests(self, columns: list[str]) -> Array:
        secret = self.policy.load_secret()
        return digests_of_people(self._schema, *self._rows, self._people, columns, secret)

    def _stored(self) -> dict[Path, _Record]:
        """This site's approvals of any study, the oldest first."""
        records = {}
        for path in sorted(self.policy.file("approvals").glob("*/approval.json")):
            try:
                record = msgspec.json.decode(path.read_bytes(), type=_Record)
            except msgspec.DecodeError as error:
                raise ValueError(f"{path} is damaged, or from a newer release: {error}") from None
            if self.name == record.site or self._public_key == record.site_key:
                records[path.parent] = record
        return records

    def _of_this_study(self) -> list[tuple[Path, _Record]]:
        return [
            (folder, record)
            for folder, record in self._stored().items()
            if (record.study, record.site) == (self.study.fingerprint, self.name)
        ]

    def _open(self, folder: Path, record: _Record) -> Approval:
        # The same study on the same rows draws the same samples, so repeating it shows no more.
        lasting = self._key.private_numbers().private_value.to_bytes(128)
        info = b"drf-flower samples 1\n" + self.study.digest + self._rows_hash
        return Approval(self.study, folder, record, HKDF(SHA256(), 32, None, info).derive(lasting))

    @property
    def count(self) -> int:
        """How often the site has approved this study."""
        return len(self._of_this_study())

    def current(self) -> Approval | None:
        """The latest approval of the study, if the rows are still those that it was given on."""
        for folder, record in self._of_this_study()[-1:]:
            if record.rows == self._rows_hash:
                return self._open(folder, record)
        return None

    def changed_people(self) -> list[int]:
        """For each earlier approval that answered anything about such rows, how many differ now."""
        names, changes = set(map(fold, self._schema.names)), []
        for folder, record in self._stored().items():
            if not (folder / "steps" / "2").exists() or names.isdisjoint(record.columns):
                continue
            before = np.frombuffer((folder / "people").read_bytes(), "<u8")
            changed = most = max(len(before), self.n_people)
            if names.issuperset(record.columns):
                changed = count_changed(before, self._digests(record.columns))
            # Under other columns or units nobody matches, and only the numbers compare.
            changes.append(abs(self.n_people - len(before)) if changed == most else changed)
        return changes

    def check_change(self) -> None:
        """Raise ValueError if a run now, less an earlier one, would describe a few people."""
        floor = self.study.leaf_floor
        few = [changed for changed in self.changed_people() if 0 < changed < floor]
        if few and not self.study.privacy:
            raise ValueError(
                f"{few[-1]} {'person differs' if few[-1] == 1 else 'people differ'} from the rows "
                f"of an earlier approval, which is under the floor of {floor}. Subtracting one run "
                "from the other would reveal them. Use the earlier rows, or wait until at least "
                f"{floor} people have changed."
            )

    def approve(self) -> Approval:
        """Store a new approval, with a fresh key for secure sums."""
        with FileLock(self.policy.file("approvals.lock")):
            self.check_change()
            private_key = secure_sums.new_private_key()
            columns = sorted(map(fold, self._schema.names))
            sum_key = secure_sums.public_key(private_key)
            record = _Record(
                version=1,
                time=datetime.now(UTC),
                site=self.name,
                site_key=self._public_key,
                study=self.study.fingerprint,
                rows=self._rows_hash,
                columns=columns,
                private_key=private_key,
                signature=identity.sign_approval(self._key, self.study.digest, self.name, sum_key),
            )
            approvals = self.policy.file("approvals")
            numbers = (int(path.name) for path in approvals.glob("*") if path.name.isdecimal())
            folder = approvals / f"{max(numbers, default=0) + 1:06}"
            digests = self._digests(columns).astype("<u8").tobytes()
            write_lastingly(folder / "people", digests)
            write_lastingly(folder / "approval.json", msgspec.json.encode(record))
        return self._open(folder, record)

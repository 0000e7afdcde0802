"""The table that an experiment runs on."""

from functools import cached_property

from msgspec.structs import replace

from drf_flower.evaluation.split import Split, sites_by_column
from drf_flower.study import Division, Study
from drf_flower.table.files import ParsedTable, read_table
from drf_flower.table.reading import Reading

_DIGITS_FEATURE = "pixel_4_4"  # in the middle of the image, so it tells digits apart


class Dataset:
    """The file of a `study`, or scikit-learn's digits if it names none. It is read once."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self.file = study.files[0] if study.files else None
        self.name = self.file.name if self.file else "scikit-learn's digits"

    @cached_property
    def table(self) -> ParsedTable:
        """The rows."""
        if self.file:
            return read_table(self.file, self._study.reading)
        from sklearn.datasets import load_digits

        X, y = load_digits(return_X_y=True, as_frame=True)
        return ParsedTable(X, y, [], Reading())

    def split(self, n_sites: int, partition: str = "", mu: float | None = None) -> Split:
        """The rows among `n_sites` sites. A `partition` or `mu` replaces the study's."""
        study, rows = self._study, (self.table.X, self.table.y)
        division = study.division or Division()
        if division.site_column:
            sites = sites_by_column(*rows, division.site_column)
            return Split.of_sites(sites, study.task.name, study.seed)
        division = replace(
            division,
            sites=n_sites,
            partition=partition or division.partition,
            feature=division.feature or ("" if self.file else _DIGITS_FEATURE),
            mu=division.mu if mu is None else mu,
        )
        return Split.of_partition(rows, division, study.task.name, study.seed)

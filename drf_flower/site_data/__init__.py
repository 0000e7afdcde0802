"""A site's table under a study's names, checked against the study before anything is sent."""

from drf_flower.site_data.from_file import read_for_study
from drf_flower.site_data.from_frame import conform

__all__ = ["conform", "read_for_study"]

"""The summary of a fitted model."""

from collections.abc import Iterator
from typing import Self

import xarray

from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset_summary import FittedSummary
from formlets.core.errors import format_count, format_list


class ModelSummary(FittedSummary):
    crossing_samples: int | None = None
    variance_ratio: list[float]

    @classmethod
    def from_dataset(cls, result: xarray.Dataset) -> Self:
        summary = super().from_dataset(result)
        if "crossing_samples" in result.attrs:
            summary.crossing_samples = result.attrs["crossing_samples"]
        summary.variance_ratio = result["variance_ratio"].values.tolist()
        summary.unusable = list(get_dict_attribute(result, "unusable"))
        return summary

    def describe_details(self) -> Iterator[str]:
        if ratios := self.variance_ratio:
            percentages = format_list([f"{ratio:.1%}" for ratio in ratios], max_count=8)
            yield f"{format_count(len(ratios), 'mode')} with {sum(ratios):.1%} of the variance: {percentages}"
        yield from self.describe_unusable()
        if count := self.crossing_samples:
            yield f"{count} of 100 random shapes from it cross themselves. None do with --kind formlet."
        yield from super().describe_details()

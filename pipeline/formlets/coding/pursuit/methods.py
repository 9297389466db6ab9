"""The encoding methods: named parameter sets for the pursuit loop."""

import functools
from dataclasses import dataclass, replace

from formlets.core.options import (
    MAX_FORMLETS,
    PAPER_GRID,
    PLANNED_FORMLETS,
    PLANNED_WITH_MAX_ERROR,
    CodingOptions,
)
from formlets.kernels.simd import LANES

PAPER_POINTS = 128
_MAX_STRIDE = 32
_DESCENT_OPTIONS = ("descents", "xtol", "ftol")
_METHOD_OPTIONS = ("grid", "scales", *_DESCENT_OPTIONS)


@dataclass(frozen=True)
class Method:
    """Parameters of the pursuit loop.

    Attributes
    ----------
    grid, scales
        The dictionary's size. If `grid` is None, candidates are proposed near points with large residuals.
    proposals
        The number of sites proposed for each view.
    descents, descent_steps, xtol, ftol
        The number of top candidates that are optimised, and the optimiser's stopping criteria.
    rematch
        Whether points are rematched to the target and all formlets are refined jointly. If not, the
        correspondence is fixed, as in the paper, and the attributes below are ignored.
    shortlist
        The number of candidates for each view among which `extend_fits` chooses.
    density
        Working points per formlet.
    min_stride, strides_per_doubling
        The minimum number of formlets that a step adds, and the number of steps that double a long code.
    joint_steps, final_steps
        The number of joint refinement steps after each addition, and at the end.
    rollback_factor
        An addition is rolled back if it increases the cost by this factor.
    depths
        The number of positions in the code at which a formlet may be inserted. 1 means only the end.
    beam, branches
        The beam width for each outline, and the number of extensions tried for each code.
    is_thorough
        Whether a complex outline is fitted more closely than faithfulness requires.
    """

    descents: int = 1
    grid: int | None = None
    scales: int | None = None
    proposals: int = 128
    descent_steps: int = 4
    xtol: float = 1e-2
    ftol: float = 1e-3
    rematch: bool = True
    shortlist: int = 80
    density: float = 9
    min_stride: int = 1
    strides_per_doubling: int = 6
    joint_steps: int = 2
    final_steps: int = 16
    rollback_factor: float = 2
    depths: int = 1
    beam: int = 1
    branches: int = 1
    is_thorough: bool = True

    @property
    def max_final_improvement(self) -> float:
        """The typical upper bound on the factor by which the final steps reduce the estimated error."""
        return min(max(1 + self.final_steps / 10, 1.35), 2.6)

    def compute_stride(self, formlets: int) -> int:
        """Return the number of formlets that a step adds to a code of length `formlets`."""
        if not self.rematch or formlets < 4:
            return 1
        growth = int(formlets * (2 ** (1 / self.strides_per_doubling) - 1))
        return min(max(growth if formlets >= PLANNED_FORMLETS else 0, self.min_stride), _MAX_STRIDE)

    def count_sites(self, stride: int) -> int:
        """Return the number of sites that a search proposes for each view."""
        return self.proposals * (1 + stride) // 2

    def count_candidates(self, stride: int) -> int:
        """Return the number of candidates that a search returns for each view."""
        max_count = self.grid**2 * self.scales if self.grid and self.scales else 3 * self.count_sites(stride)
        return min(max(self.descents, self.shortlist * (3 + stride) // 4, 1), max_count)

    def count_points(self, formlets: int, detail: float = 1) -> int:
        """Return the number of working points for a code. `detail` scales the number for a short code."""
        if not self.rematch:
            return PAPER_POINTS * (1 + formlets // 40)
        min_points = detail * max(PAPER_POINTS, self.density * min(formlets, PLANNED_FORMLETS))
        return round_to_lanes(max(min_points, self.density * formlets))


def round_to_lanes(points: float) -> int:
    """Round `points` to the nearest multiple of `LANES`, as the kernels require."""
    return LANES * round(points / LANES)


_DESCENT = Method(
    descents=25,
    grid=PAPER_GRID,
    scales=13,
    descent_steps=100,
    xtol=1e-3,
    ftol=1e-6,
    rematch=False,
    shortlist=0,
    joint_steps=0,
    final_steps=0,
)
METHODS = {
    "dictionary": replace(_DESCENT, descents=0, grid=64, scales=16),
    "descent": _DESCENT,
    "fast": Method(
        proposals=32,
        descent_steps=3,
        shortlist=16,
        density=4,
        min_stride=3,
        joint_steps=1,
        final_steps=3,
        rollback_factor=4,
        is_thorough=False,
    ),
    "refined": Method(),
    "best": Method(
        shortlist=48,
        density=13,
        strides_per_doubling=12,
        joint_steps=6,
        final_steps=60,
        depths=3,
        beam=8,
        branches=2,
    ),
}
# Short codes are cheap to refine, and benefit most from refinement.
_REFINED_BY_MAX_LENGTH = {
    10: Method(shortlist=32, joint_steps=6, final_steps=30, depths=3, beam=3, branches=2),
    20: Method(joint_steps=5, final_steps=24),
}
_GUIDED = Method(density=8, strides_per_doubling=11, joint_steps=4, final_steps=24, rollback_factor=1.1)


@functools.lru_cache(maxsize=1024)
def get_method(settings: CodingOptions, formlets: int | None = None) -> Method:
    """Return the method that `settings` names, with the user's overrides applied.

    With `max_error`, the result depends on the current code length, `formlets`.
    """
    method = METHODS[settings.method]
    if settings.method == "refined":
        length = formlets if settings.max_error and formlets is not None else get_planned_formlets(settings)
        variants = (variant for limit, variant in _REFINED_BY_MAX_LENGTH.items() if length <= limit)
        method = next(variants, method)
    method = _with_options(method, settings, _METHOD_OPTIONS)
    if method.grid or method.scales or settings.device == "gpu":
        method = replace(method, grid=method.grid or _DESCENT.grid, scales=method.scales or _DESCENT.scales)
    return method


@functools.lru_cache(maxsize=1024)
def get_guided_method(settings: CodingOptions) -> Method:
    """Return the method for guided pursuit. It has no dictionary, whose scales would be too large."""
    method = replace(_GUIDED, is_thorough=METHODS[settings.method].is_thorough)
    return _with_options(method, settings, _DESCENT_OPTIONS)


def _with_options(method: Method, settings: CodingOptions, names: tuple[str, ...]) -> Method:
    if settings.max_error:
        # Small strides avoid skipping the first length that reaches `max_error`.
        method = replace(method, min_stride=1, strides_per_doubling=24)
    overrides = {name: value for name in names if (value := getattr(settings, name)) is not None}
    return replace(method, **overrides)


def can_run_entirely_on_gpu(settings: CodingOptions) -> bool:
    """Return whether a step is only a scan and a gain, so that the GPU can run many without the host."""
    method = get_method(settings)
    return settings.device == "gpu" and not (method.rematch or method.descents)


def get_planned_formlets(settings: CodingOptions) -> int:
    """Return the maximum code length, which is exceeded only to make a code faithful."""
    if settings.k is not None:
        return settings.k
    return PLANNED_WITH_MAX_ERROR if settings.max_error else PLANNED_FORMLETS


def get_max_formlets(settings: CodingOptions) -> int:
    """Return the hard limit on the code length.

    It exceeds `get_planned_formlets` only for methods with `rematch`, when `k` is None.
    """
    can_extend = settings.k is None and get_method(settings).rematch
    return MAX_FORMLETS if can_extend else get_planned_formlets(settings)


def resolve_settings(settings: CodingOptions) -> CodingOptions:
    """Return `settings` with the method's defaults filled in, as a store records them.

    For methods with `rematch`, a `k` of None stays None.
    """
    method = get_method(settings)
    k = settings.k if method.rematch else get_planned_formlets(settings)
    return replace(settings, k=k, **{name: getattr(method, name) for name in _METHOD_OPTIONS})

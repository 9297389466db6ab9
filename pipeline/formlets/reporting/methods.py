"""Generate a methods paragraph for a paper, with references, from the settings that were used."""

from collections.abc import Iterator

from formlets._version import __version__
from formlets.core.attributes import get_dict_attribute
from formlets.core.errors import format_count
from formlets.reporting.label_analysis import Overview
from formlets.reporting.sentences import format_left_out

_REFERENCES = {
    "Anderson et al. 2017": (
        "Anderson, M. J., Walsh, D. C. I., Clarke, K. R., Gorley, R. N. and Guerra-Castro, E. (2017). Some "
        "solutions to the multivariate Behrens-Fisher problem for dissimilarity-based analyses. Australian "
        "and New Zealand Journal of Statistics 59, 57-79."
    ),
    "Bookstein 1997": (
        "Bookstein, F. L. (1997). Landmark methods for forms without landmarks: morphometrics of group "
        "differences in outline shape. Medical Image Analysis 1, 225-243."
    ),
    "Collyer et al. 2015": "Collyer, M. L., Sekora, D. J. and Adams, D. C. (2015). A method for analysis of "
    "phenotypic change for phenotypes described by high-dimensional data. Heredity 115, 357-365.",
    "Drake and Klingenberg 2008": (
        "Drake, A. G. and Klingenberg, C. P. (2008). The pace of morphological change: historical "
        "transformation of skull shape in St Bernard dogs. Proceedings of the Royal Society B 275, 71-76."
    ),
    "Elder et al. 2013": "Elder, J. H., Oleskiw, T. D., Yakubovich, A. and Peyré, G. (2013). On growth and "
    "formlets: sparse multi-scale coding of planar shape. Image and Vision Computing 31, 1-13.",
    "Goodall 1991": (
        "Goodall, C. R. (1991). Procrustes methods in the statistical analysis of shape. Journal of the "
        "Royal Statistical Society B 53, 285-339."
    ),
    "Rohlf and Slice 1990": "Rohlf, F. J. and Slice, D. (1990). Extensions of the Procrustes method for the "
    "optimal superimposition of landmarks. Systematic Zoology 39, 40-59.",
    "Westfall and Young 1993": (
        "Westfall, P. H. and Young, S. S. (1993). Resampling-Based Multiple Testing. Wiley."
    ),
}
_REMOVED = {"similarity": "position, rotation and size", "rigid": "position and rotation"}


def describe_methods(overview: Overview) -> tuple[str, list[str]]:
    """Return the paragraph, and the references that it cites."""
    paragraph = " ".join([*_describe_model(overview), *_describe_tests(overview)])
    return paragraph, [reference for key, reference in _REFERENCES.items() if key in paragraph]


def _describe_model(overview: Overview) -> Iterator[str]:
    model = overview.model
    settings = get_dict_attribute(model, "settings")
    kind = "landmark configuration" if settings["landmarks"] else "outline"
    yield f"We analysed {format_count(model.sizes['shape'], kind)} with formlets {__version__}."
    if left_out := format_left_out(get_dict_attribute(model, "left_out")):
        yield f"We left out {left_out}."
    has_template = any(str(name).startswith("template_") for name in model.variables)
    if not settings["landmarks"]:
        matching = "elastic matching" if settings.get("match") == "elastic" else "equal steps of arc length"
        points = settings["points"]
        yield f"Each outline was represented by {points} points, put into correspondence by {matching}."
    elif has_template and settings["slide_by"] != "none":
        criterion = "bending energy" if settings["slide_by"] == "bending" else "Procrustes distance"
        yield f"Semilandmarks slid along their curves to minimise {criterion} (Bookstein 1997)."
    if settings.get("impute_missing"):
        yield "Missing landmarks were estimated from the mean by a thin-plate spline."
    if settings["align"] in _REMOVED:
        mirrored = ", and shapes that fitted better as mirror images were reflected" * settings["reflect"]
        removed = _REMOVED[settings["align"]]
        yield f"Generalised Procrustes analysis (Rohlf and Slice 1990) removed {removed}{mirrored}."
    features = "signed distance fields" if settings["model"] == "levelset" else "aligned coordinates"
    yield (
        f"Of a principal component analysis of the {features} we kept "
        f"{format_count(model.sizes['mode'], 'component')}, with {model['variance_ratio'].values.sum():.1%} "
        "of the variance."
    )


def _describe_tests(overview: Overview) -> Iterator[str]:
    if not (tests := overview.tests):
        return
    attributes = tests[0].anova.attrs
    labels = ", ".join(result.label for result in overview.results) or "log centroid size"
    together = " Each label was tested alone." * (len(tests) > 1)
    size = ", with and without log centroid size as a covariate" * any(test.at_equal_size for test in tests)
    units = " or ".join(dict.fromkeys(test.anova.attrs["unit"] for test in tests))
    blocks = f", within each {attributes['within']}" * bool(attributes["within"])
    yield (
        f"The dependence of shape on {labels} was tested by Procrustes ANOVA (Goodall 1991) with type "
        f"{attributes['type']} sums of squares{size}.{together} P-values come from "
        f"{attributes['permutations']:,} permutations of residuals (Collyer et al. 2015){blocks}, with "
        f"each {units} as an independent unit and a statistic that allows for unequal variances (Anderson "
        "et al. 2017)."
    )
    yield "Allometry is shown as the regression score (Drake and Klingenberg 2008)."
    if any(result.has_groups for result in overview.results):
        yield "Pairs of groups were compared with a step-down correction (Westfall and Young 1993)."
        yield "The accuracy of classification was estimated by five-fold cross-validation."
    if any(result.differences is not None for result in overview.results):
        yield (
            "Local differences were tested at each point, with a correction by the maximum statistic over "
            "the whole shape, and drawn with chains of local warps that cannot fold, after Elder et al. 2013."
        )

"""Whether some data suits a head, found out before any worker starts."""

from contextlib import closing

from heads.spec import HeadSpec
from pipelines.base.errors import DataError, UsageError
from pipelines.features.discovery import Data
from pipelines.features.read_options import ReadOptions
from pipelines.features.reader import Reader
from pipelines.storage.shard import Shard


def fit_to_data(spec: HeadSpec, data: Data, options: ReadOptions) -> tuple[HeadSpec, str | None]:
    """`spec` with the options that the data settles, and the data's backbone tag.

    Refuses data that contradicts an option which `spec` already has.
    """
    options.check(spec)
    spec, backbone = options.applied_to(spec, data), options.backbone
    for root, layout in data.layouts.items():
        if layout.head != spec.kind:
            raise DataError(
                f"{root} is a cache for the {layout.head} head, not for {spec.kind}.", "Check the head and the path."
            )
        width_name = spec.options.width_name()
        for name, held in (layout.options | {width_name: layout.width}).items():
            wanted = spec.given().get(name)
            if wanted not in (None, held):
                what = "a feature width" if name == width_name else name
                raise DataError(
                    f"{root} has {what} of {held}; expected {wanted}.",
                    "Use the features that this model was made for, imported with the same options.",
                )
            spec = spec.updated(**{name: held})
        require_backbone(root, layout.backbone, backbone)
        backbone = backbone or layout.backbone
    if options.usual_stride and spec.windowing and not spec.given().get("stride"):
        spec = spec.updated(stride=options.usual_stride)
    if options.stride and not spec.windowing:
        raise UsageError("--stride is the step between windows of a video.", "Give --window too.")
    raw = [shard for shard in data.shards if not shard.cached]
    if spec.width is None:
        width = _first_width(Reader(spec, options, wanted=()), raw)
        if width is None and options.shape:
            raise DataError(f"No row of {data} has features {options.shape[-1]:,} wide.", "Check --shape.")
        if width is None:
            raise DataError(f"The input {data} is empty: no row has features.", "Check the job that wrote it.")
        spec = spec.with_width(width)
    elif raw:
        if options.shape and options.shape[-1] != spec.width:
            raise DataError(f"--shape makes features {options.shape[-1]:,} wide; expected {spec.width}.", "Check it.")
        with closing(Reader(spec, options, wanted=()).rows(raw[0])) as batches:
            next(batches, None)  # a wrong column or width shows here
    return spec, backbone


def _first_width(reader: Reader, shards: list[Shard]) -> int | None:
    for shard in shards:
        if width := reader.width_of(shard):
            return width
    return None


def require_backbone(source: object, found: str | None, expected: str | None) -> None:
    if found and expected and found != expected:
        raise DataError(
            f"{source} has features of the backbone {found}; expected {expected}.",
            "Features of different backbones look alike but don't mix. Use the matching model or data.",
        )

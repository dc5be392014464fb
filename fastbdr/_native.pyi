from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastbdr.ops.sample_table import TableArguments

version: str
isa: str
available_isas: list[str]
cuda_architectures: list[str]

# The flags of a forward function's `outputs`.
LOSS_ONLY: int
SAVE_FOR_BACKWARD: int
RETURN_STATS: int

# The layouts of the structures in csrc/common.
COUNTS_SIZE: int
GRAD_COEFFICIENT_COUNT: int
MARGIN_BIN_WIDTH: float
POSITION_HISTOGRAM_LAYOUT: dict[str, int]
POSITION_TABLE_LAYOUT: dict[str, int]
PROBABILITY_SCALE: float
RANGE_ERROR_SIZE: int
ROW_STATS_LAYOUT: tuple[tuple[str, int, str], ...]
SAMPLE_TABLE_LAYOUT: dict[str, int]
SAMPLE_TABLE_STATUS_LAYOUT: dict[str, int]
SUMMARY_SIZE: int
TRAINED: int

# The losses, the mask, the index buffer, the summary and edges, and the counts and histogram.
_Analysis = tuple[Any, Any, Any, Any, Any]
_Range = tuple[float, float] | None

def load_openmp(path: str, /) -> bool: ...
def get_thread_count() -> int: ...
def get_cuda_unavailable_reason() -> str: ...
def raise_range_error(kind: int, value: int, limit: int, /) -> None: ...
def compute_permutation(size: int, seed: int, epoch: int, first: int, stride: int, /) -> Any: ...
def filter(losses: object, alpha: float, mask: object, /) -> Any: ...
def analyze(
    losses: object, alpha: float, bins: int, range: _Range, mask: object, /
) -> _Analysis: ...
def analyze_logits(
    logits: object, target: object, alpha: float, bins: int, range: _Range, ignore_index: int, /
) -> _Analysis: ...
def cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    sample_weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    table: TableArguments | None,
    outputs: int,
    position_mask: Sequence[Any] | None = None,
    /,
) -> tuple[Tensor, Any, Any]: ...
def cross_entropy_backward(
    grad_output: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, saved: Tensor, /
) -> Tensor: ...
def cross_entropy_backward_in_place(
    grad_output: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, saved: Tensor, /
) -> Tensor: ...
def binary_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    sample_weight: Tensor | None,
    reduction: str,
    table: TableArguments | None,
    outputs: int,
    /,
) -> tuple[Tensor, Any, Any, Any]: ...
def record_positions(
    entries: Tensor,
    index: Tensor,
    packed_stats: Tensor,
    shape: list[int],
    segments: list[Tensor],
    counters: list[Tensor],
    /,
) -> Tensor: ...
def mask_invalid_targets(
    status: Tensor, target: Tensor, class_count: int, ignore_index: int, /
) -> Tensor: ...
def update_sample_table(table: TableArguments, stats: list[Tensor], /) -> Tensor: ...

knn_max_dimensions: int
knn_max_samples: int
knn_component_multiple: int

class Projection: ...
class SearchParameters: ...

# None as `parameters` requests an exact search. A search returns None if `queries` is not an array
# that it can read in place.
class IVFIndex:
    nbytes: int
    def get_labels(self) -> Any: ...
    def get_assignments(self) -> dict[str, Any]: ...
    def select_unique_samples(self, sample_ids: Any, /) -> Any: ...
    def predict_leave_one_out(
        self, sample_ids: Any, k: int, parameters: SearchParameters, /
    ) -> Any: ...
    def measure_required_parameters(self, sample_ids: Any, k: int, /) -> Any: ...
    def find_neighbors(
        self, queries: object, k: int, parameters: SearchParameters | None, /
    ) -> Any: ...
    def predict(self, queries: object, k: int, parameters: SearchParameters | None, /) -> Any: ...
    def predict_proba(
        self, queries: object, k: int, parameters: SearchParameters | None, /
    ) -> Any: ...
    def count_distances(
        self, queries: object, k: int, parameters: SearchParameters | None, /
    ) -> Any: ...

def make_projection(*, mean: Any, scale: float, components: Any, metric: str) -> Projection: ...
def make_search_parameters(
    *,
    coarse_probe_radius_factor: float,
    probe_radius_factor: float,
    rerank_ratio: float,
    early_exit_ratio: float,
    radius_check_ratio: float,
    exact_fallback: bool,
) -> SearchParameters: ...
def train_ivf_clusters(
    *, samples: Any, labels: Any, projection: Projection, held_out_ids: Any
) -> dict[str, Any]: ...
def build_ivf_index(
    *,
    samples: Any,
    labels: Any,
    projection: Projection,
    held_out_ids: Any,
    cluster_ids: Any,
    coarse_cluster_ids: Any,
) -> IVFIndex: ...

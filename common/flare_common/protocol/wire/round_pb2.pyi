from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("ticket", "round", "deltas", "blocks", "digest", "buffers", "rest", "blocks_left", "greeting", "brief", "train", "calibrate", "validate", "finish", "pack_part")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    DELTAS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    REST_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_LEFT_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    CALIBRATE_FIELD_NUMBER: _ClassVar[int]
    VALIDATE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    PACK_PART_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    round: int
    deltas: _containers.RepeatedScalarFieldContainer[bytes]
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    digest: int
    buffers: Buffers
    rest: int
    blocks_left: int
    greeting: Greeting
    brief: Brief
    train: Train
    calibrate: Empty
    validate: Validate
    finish: Empty
    pack_part: PackPart
    def __init__(self, ticket: _Optional[int] = ..., round: _Optional[int] = ..., deltas: _Optional[_Iterable[bytes]] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ..., digest: _Optional[int] = ..., buffers: _Optional[_Union[Buffers, _Mapping]] = ..., rest: _Optional[int] = ..., blocks_left: _Optional[int] = ..., greeting: _Optional[_Union[Greeting, _Mapping]] = ..., brief: _Optional[_Union[Brief, _Mapping]] = ..., train: _Optional[_Union[Train, _Mapping]] = ..., calibrate: _Optional[_Union[Empty, _Mapping]] = ..., validate: _Optional[_Union[Validate, _Mapping]] = ..., finish: _Optional[_Union[Empty, _Mapping]] = ..., pack_part: _Optional[_Union[PackPart, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("ticket", "update", "done", "status", "unbriefed", "lost", "digests", "forgot_since", "buffers", "scores", "skipped", "failure", "wants_pack", "usage")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    UNBRIEFED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    FORGOT_SINCE_FIELD_NUMBER: _ClassVar[int]
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    WANTS_PACK_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    update: Update
    done: Empty
    status: Status
    unbriefed: Empty
    lost: Empty
    digests: bytes
    forgot_since: int
    buffers: Buffers
    scores: Scores
    skipped: str
    failure: Failure
    wants_pack: int
    usage: Usage
    def __init__(self, ticket: _Optional[int] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., done: _Optional[_Union[Empty, _Mapping]] = ..., status: _Optional[_Union[Status, _Mapping]] = ..., unbriefed: _Optional[_Union[Empty, _Mapping]] = ..., lost: _Optional[_Union[Empty, _Mapping]] = ..., digests: _Optional[bytes] = ..., forgot_since: _Optional[int] = ..., buffers: _Optional[_Union[Buffers, _Mapping]] = ..., scores: _Optional[_Union[Scores, _Mapping]] = ..., skipped: _Optional[str] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., wants_pack: _Optional[int] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("spent", "daily", "overhead")
    SPENT_FIELD_NUMBER: _ClassVar[int]
    DAILY_FIELD_NUMBER: _ClassVar[int]
    OVERHEAD_FIELD_NUMBER: _ClassVar[int]
    spent: int
    daily: int
    overhead: int
    def __init__(self, spent: _Optional[int] = ..., daily: _Optional[int] = ..., overhead: _Optional[int] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("version", "brief", "plan")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    version: int
    brief: bytes
    plan: int
    def __init__(self, version: _Optional[int] = ..., brief: _Optional[bytes] = ..., plan: _Optional[int] = ...) -> None: ...

class Brief(_message.Message):
    __slots__ = ("run", "task", "task_installed", "task_version", "settings", "tensors", "origin", "layers", "task_digest", "from_init", "pack", "grids")
    class LayersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class GridsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Grid
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Grid, _Mapping]] = ...) -> None: ...
    RUN_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    TASK_INSTALLED_FIELD_NUMBER: _ClassVar[int]
    TASK_VERSION_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TASK_DIGEST_FIELD_NUMBER: _ClassVar[int]
    FROM_INIT_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    GRIDS_FIELD_NUMBER: _ClassVar[int]
    run: bytes
    task: str
    task_installed: bool
    task_version: str
    settings: str
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    origin: bytes
    layers: _containers.ScalarMap[str, str]
    task_digest: str
    from_init: bool
    pack: Offer
    grids: _containers.MessageMap[int, Grid]
    def __init__(self, run: _Optional[bytes] = ..., task: _Optional[str] = ..., task_installed: bool = ..., task_version: _Optional[str] = ..., settings: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., origin: _Optional[bytes] = ..., layers: _Optional[_Mapping[str, str]] = ..., task_digest: _Optional[str] = ..., from_init: bool = ..., pack: _Optional[_Union[Offer, _Mapping]] = ..., grids: _Optional[_Mapping[int, Grid]] = ...) -> None: ...

class Grid(_message.Message):
    __slots__ = ("exponent", "turns")
    EXPONENT_FIELD_NUMBER: _ClassVar[int]
    TURNS_FIELD_NUMBER: _ClassVar[int]
    exponent: int
    turns: bytes
    def __init__(self, exponent: _Optional[int] = ..., turns: _Optional[bytes] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("sha256", "size", "key", "serial")
    SHA256_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    sha256: bytes
    size: int
    key: bytes
    serial: int
    def __init__(self, sha256: _Optional[bytes] = ..., size: _Optional[int] = ..., key: _Optional[bytes] = ..., serial: _Optional[int] = ...) -> None: ...

class PackPart(_message.Message):
    __slots__ = ("offset", "data")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    offset: int
    data: bytes
    def __init__(self, offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "shape", "dtype", "role")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    role: str
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., role: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("ticket", "round", "whole", "exports", "identity", "name", "task_digest")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    EXPORTS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    round: int
    whole: bool
    exports: bool
    identity: str
    name: str
    task_digest: str
    def __init__(self, ticket: _Optional[int] = ..., round: _Optional[int] = ..., whole: bool = ..., exports: bool = ..., identity: _Optional[str] = ..., name: _Optional[str] = ..., task_digest: _Optional[str] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("number", "data", "codes", "centre")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    number: int
    data: bytes
    codes: bytes
    centre: int
    def __init__(self, number: _Optional[int] = ..., data: _Optional[bytes] = ..., codes: _Optional[bytes] = ..., centre: _Optional[int] = ...) -> None: ...

class Train(_message.Message):
    __slots__ = ("counted", "recovery", "loss_ratio", "config", "wants_metrics", "privacy")
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_FIELD_NUMBER: _ClassVar[int]
    LOSS_RATIO_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    WANTS_METRICS_FIELD_NUMBER: _ClassVar[int]
    PRIVACY_FIELD_NUMBER: _ClassVar[int]
    counted: int
    recovery: Recovery
    loss_ratio: float
    config: str
    wants_metrics: bool
    privacy: Privacy
    def __init__(self, counted: _Optional[int] = ..., recovery: _Optional[_Union[Recovery, _Mapping]] = ..., loss_ratio: _Optional[float] = ..., config: _Optional[str] = ..., wants_metrics: bool = ..., privacy: _Optional[_Union[Privacy, _Mapping]] = ...) -> None: ...

class Privacy(_message.Message):
    __slots__ = ("rounds", "rounds_left", "fleet", "drawn")
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    FLEET_FIELD_NUMBER: _ClassVar[int]
    DRAWN_FIELD_NUMBER: _ClassVar[int]
    rounds: int
    rounds_left: int
    fleet: int
    drawn: int
    def __init__(self, rounds: _Optional[int] = ..., rounds_left: _Optional[int] = ..., fleet: _Optional[int] = ..., drawn: _Optional[int] = ...) -> None: ...

class Validate(_message.Message):
    __slots__ = ("config",)
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    config: str
    def __init__(self, config: _Optional[str] = ...) -> None: ...

class Recovery(_message.Message):
    __slots__ = ("complete", "updates", "draws")
    class UpdatesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    class DrawsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    complete: bool
    updates: _containers.ScalarMap[int, bytes]
    draws: _containers.ScalarMap[int, int]
    def __init__(self, complete: bool = ..., updates: _Optional[_Mapping[int, bytes]] = ..., draws: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("payload", "examples", "loss", "residual_norm", "metrics", "start_loss", "data_scale", "epsilon", "draws")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class DrawsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    RESIDUAL_NORM_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    START_LOSS_FIELD_NUMBER: _ClassVar[int]
    DATA_SCALE_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    examples: int
    loss: float
    residual_norm: float
    metrics: _containers.ScalarMap[str, float]
    start_loss: int
    data_scale: int
    epsilon: float
    draws: _containers.ScalarMap[int, int]
    def __init__(self, payload: _Optional[bytes] = ..., examples: _Optional[int] = ..., loss: _Optional[float] = ..., residual_norm: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., start_loss: _Optional[int] = ..., data_scale: _Optional[int] = ..., epsilon: _Optional[float] = ..., draws: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Buffers(_message.Message):
    __slots__ = ("tensors", "norms", "codes")
    class TensorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    NORMS_FIELD_NUMBER: _ClassVar[int]
    CODES_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.ScalarMap[int, bytes]
    norms: _containers.RepeatedCompositeFieldContainer[Norm]
    codes: bytes
    def __init__(self, tensors: _Optional[_Mapping[int, bytes]] = ..., norms: _Optional[_Iterable[_Union[Norm, _Mapping]]] = ..., codes: _Optional[bytes] = ...) -> None: ...

class Norm(_message.Message):
    __slots__ = ("mean", "centre", "apart")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    APART_FIELD_NUMBER: _ClassVar[int]
    mean: int
    centre: int
    apart: bytes
    def __init__(self, mean: _Optional[int] = ..., centre: _Optional[int] = ..., apart: _Optional[bytes] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("totals", "examples", "states")
    class Total(_message.Message):
        __slots__ = ("sum", "count")
        SUM_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        sum: float
        count: float
        def __init__(self, sum: _Optional[float] = ..., count: _Optional[float] = ...) -> None: ...
    class TotalsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Scores.Total
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Scores.Total, _Mapping]] = ...) -> None: ...
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    totals: _containers.MessageMap[str, Scores.Total]
    examples: int
    states: bytes
    def __init__(self, totals: _Optional[_Mapping[str, Scores.Total]] = ..., examples: _Optional[int] = ..., states: _Optional[bytes] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("text", "diverged")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    text: str
    diverged: bool
    def __init__(self, text: _Optional[str] = ..., diverged: bool = ...) -> None: ...

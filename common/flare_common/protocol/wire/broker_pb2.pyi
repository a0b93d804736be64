from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Envelope(_message.Message):
    __slots__ = ("version", "gateway", "epoch", "run", "name", "closed", "offset", "data", "received")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GATEWAY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    version: int
    gateway: int
    epoch: int
    run: int
    name: str
    closed: bool
    offset: int
    data: bytes
    received: int
    def __init__(self, version: _Optional[int] = ..., gateway: _Optional[int] = ..., epoch: _Optional[int] = ..., run: _Optional[int] = ..., name: _Optional[str] = ..., closed: bool = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ..., received: _Optional[int] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("seat", "admit", "drop", "probe", "frame_limit", "keep", "frames", "left_out")
    SEAT_FIELD_NUMBER: _ClassVar[int]
    ADMIT_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    FRAME_LIMIT_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    seat: int
    admit: bool
    drop: int
    probe: bool
    frame_limit: int
    keep: Piece
    frames: Frames
    left_out: bool
    def __init__(self, seat: _Optional[int] = ..., admit: bool = ..., drop: _Optional[int] = ..., probe: bool = ..., frame_limit: _Optional[int] = ..., keep: _Optional[_Union[Piece, _Mapping]] = ..., frames: _Optional[_Union[Frames, _Mapping]] = ..., left_out: bool = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("number", "data")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    number: int
    data: bytes
    def __init__(self, number: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Frames(_message.Message):
    __slots__ = ("seats", "tickets", "places", "bodies", "forget")
    SEATS_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    BODIES_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    seats: _containers.RepeatedScalarFieldContainer[int]
    tickets: _containers.RepeatedScalarFieldContainer[bytes]
    places: _containers.RepeatedScalarFieldContainer[int]
    bodies: _containers.RepeatedCompositeFieldContainer[Body]
    forget: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, seats: _Optional[_Iterable[int]] = ..., tickets: _Optional[_Iterable[bytes]] = ..., places: _Optional[_Iterable[int]] = ..., bodies: _Optional[_Iterable[_Union[Body, _Mapping]]] = ..., forget: _Optional[_Iterable[int]] = ...) -> None: ...

class Body(_message.Message):
    __slots__ = ("pieces", "short")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    SHORT_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedScalarFieldContainer[int]
    short: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, pieces: _Optional[_Iterable[int]] = ..., short: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("seat", "claim", "alive", "left", "answers", "contacts")
    SEAT_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    ALIVE_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    CONTACTS_FIELD_NUMBER: _ClassVar[int]
    seat: int
    claim: Claim
    alive: bool
    left: bool
    answers: Answers
    contacts: Contacts
    def __init__(self, seat: _Optional[int] = ..., claim: _Optional[_Union[Claim, _Mapping]] = ..., alive: bool = ..., left: bool = ..., answers: _Optional[_Union[Answers, _Mapping]] = ..., contacts: _Optional[_Union[Contacts, _Mapping]] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("secret_hash", "token_hash", "name", "process")
    SECRET_HASH_FIELD_NUMBER: _ClassVar[int]
    TOKEN_HASH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    secret_hash: bytes
    token_hash: bytes
    name: str
    process: int
    def __init__(self, secret_hash: _Optional[bytes] = ..., token_hash: _Optional[bytes] = ..., name: _Optional[str] = ..., process: _Optional[int] = ...) -> None: ...

class Answers(_message.Message):
    __slots__ = ("seats", "frames")
    SEATS_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    seats: _containers.RepeatedScalarFieldContainer[int]
    frames: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, seats: _Optional[_Iterable[int]] = ..., frames: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Contacts(_message.Message):
    __slots__ = ("all",)
    ALL_FIELD_NUMBER: _ClassVar[int]
    all: _containers.RepeatedCompositeFieldContainer[Contact]
    def __init__(self, all: _Optional[_Iterable[_Union[Contact, _Mapping]]] = ...) -> None: ...

class Contact(_message.Message):
    __slots__ = ("identity", "time", "software", "pack")
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    SOFTWARE_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    identity: str
    time: float
    software: str
    pack: str
    def __init__(self, identity: _Optional[str] = ..., time: _Optional[float] = ..., software: _Optional[str] = ..., pack: _Optional[str] = ...) -> None: ...

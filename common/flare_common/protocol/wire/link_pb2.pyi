from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Up(_message.Message):
    __slots__ = ("frame", "part", "hello", "challenge", "here", "rest", "leaving", "pack")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    HERE_FIELD_NUMBER: _ClassVar[int]
    REST_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    frame: bytes
    part: bytes
    hello: Hello
    challenge: bool
    here: bool
    rest: int
    leaving: bool
    pack: str
    def __init__(self, frame: _Optional[bytes] = ..., part: _Optional[bytes] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., challenge: bool = ..., here: bool = ..., rest: _Optional[int] = ..., leaving: bool = ..., pack: _Optional[str] = ...) -> None: ...

class Down(_message.Message):
    __slots__ = ("frame", "part", "welcome", "proof", "probe", "refusal", "left_out")
    FRAME_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    frame: bytes
    part: bytes
    welcome: bool
    proof: bytes
    probe: bool
    refusal: Refusal
    left_out: bool
    def __init__(self, frame: _Optional[bytes] = ..., part: _Optional[bytes] = ..., welcome: bool = ..., proof: _Optional[bytes] = ..., probe: bool = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., left_out: bool = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("version", "secret", "process", "name", "token", "software")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    SOFTWARE_FIELD_NUMBER: _ClassVar[int]
    version: int
    secret: bytes
    process: int
    name: str
    token: bytes
    software: str
    def __init__(self, version: _Optional[int] = ..., secret: _Optional[bytes] = ..., process: _Optional[int] = ..., name: _Optional[str] = ..., token: _Optional[bytes] = ..., software: _Optional[str] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "version")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSPECIFIED: _ClassVar[Refusal.Reason]
        VERSION: _ClassVar[Refusal.Reason]
        NOT_INVITED: _ClassVar[Refusal.Reason]
        INVITE_EXPIRED: _ClassVar[Refusal.Reason]
        INVITE_USED: _ClassVar[Refusal.Reason]
        REVOKED: _ClassVar[Refusal.Reason]
        CLONE: _ClassVar[Refusal.Reason]
        FULL: _ClassVar[Refusal.Reason]
        BUSY: _ClassVar[Refusal.Reason]
        TOO_LARGE: _ClassVar[Refusal.Reason]
        MALFORMED: _ClassVar[Refusal.Reason]
        SILENT: _ClassVar[Refusal.Reason]
    UNSPECIFIED: Refusal.Reason
    VERSION: Refusal.Reason
    NOT_INVITED: Refusal.Reason
    INVITE_EXPIRED: Refusal.Reason
    INVITE_USED: Refusal.Reason
    REVOKED: Refusal.Reason
    CLONE: Refusal.Reason
    FULL: Refusal.Reason
    BUSY: Refusal.Reason
    TOO_LARGE: Refusal.Reason
    MALFORMED: Refusal.Reason
    SILENT: Refusal.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    reason: Refusal.Reason
    version: int
    def __init__(self, reason: _Optional[_Union[Refusal.Reason, str]] = ..., version: _Optional[int] = ...) -> None: ...

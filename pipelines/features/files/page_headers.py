"""Whether a Parquet page has a checksum. Neither pyarrow nor the footer says."""

from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

# Parquet's PageHeader opens with three integers: the page's type and its two sizes. The optional checksum is next.
CHECKSUM_FIELD = 4
HEADER_START_BYTES = 32


def lacks_checksum(header_start: bytes) -> bool:
    """False also for a garbled header, so that the page goes to a reader that will report it."""
    protocol = TCompactProtocol(TMemoryBuffer(header_start))
    try:
        protocol.readStructBegin()
        for expected_field in range(1, CHECKSUM_FIELD):
            _, kind, field = protocol.readFieldBegin()
            if field != expected_field or kind != TType.I32:
                return False
            protocol.skip(kind)
            protocol.readFieldEnd()
        _, _, field = protocol.readFieldBegin()
    except (TException, EOFError, KeyError):  # KeyError: a type that Thrift doesn't have
        return False
    return bool(field > CHECKSUM_FIELD)

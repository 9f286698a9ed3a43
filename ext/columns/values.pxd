from iotpool._core.columns.time_converter cimport TimeConverter
from iotpool._core.columns.scalar cimport DOUBLE, UNTYPED, Scalar


cdef object read_other(object value, Scalar* out, TimeConverter converter)
cdef dict snapshot(object mapping, str what)


cdef inline object read_scalar(object value, Scalar* out, TimeConverter converter):
    """Read a Python value in its own type; a null is UNTYPED. Keep the result while ``out.data`` is used."""
    if type(value) is not float:
        return read_other(value, out, converter)
    out.real = <double>value
    out.type = DOUBLE if out.real == out.real else UNTYPED
    return None

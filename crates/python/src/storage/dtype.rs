//! Element types, as NumPy and PyTorch name them and as the buffer protocol spells them.

use core::ffi::CStr;

use dlpark::ffi::{DLDataType, DLDataTypeCode as Code};
use pyo3::PyResult;
use pyo3::exceptions::PyValueError;

const TYPES: [(&str, DLDataType, Option<&CStr>); 17] = [
    ("bool", DLDataType::BOOL, Some(c"?")),
    ("int8", DLDataType::I8, Some(c"b")),
    ("int16", DLDataType::I16, Some(c"h")),
    ("int32", DLDataType::I32, Some(c"i")),
    ("int64", DLDataType::I64, Some(c"l")),
    ("uint8", DLDataType::U8, Some(c"B")),
    ("uint16", DLDataType::U16, Some(c"H")),
    ("uint32", DLDataType::U32, Some(c"I")),
    ("uint64", DLDataType::U64, Some(c"L")),
    ("float16", DLDataType::scalar(Code::FLOAT, 16), Some(c"e")),
    ("float32", DLDataType::F32, Some(c"f")),
    ("float64", DLDataType::F64, Some(c"d")),
    ("complex64", DLDataType::C64, Some(c"Zf")),
    ("complex128", DLDataType::C128, Some(c"Zd")),
    ("bfloat16", DLDataType::scalar(Code::BFLOAT, 16), None),
    ("float8_e4m3fn", DLDataType::F8E4M3FN, None),
    ("float8_e5m2", DLDataType::F8E5M2, None),
];

pub fn parse(name: &str) -> PyResult<DLDataType> {
    TYPES.iter().find(|known| known.0 == name).map(|known| known.1).ok_or_else(|| {
        let names = TYPES.map(|known| known.0).join(", ");
        PyValueError::new_err(format!("{name:?} is not an element type: use one of {names}"))
    })
}

pub fn name(dtype: DLDataType) -> String {
    match TYPES.iter().find(|known| known.1 == dtype) {
        Some(known) => known.0.into(),
        None => format!("dlpack({}, {}, {})", dtype.code.0, dtype.bits, dtype.lanes),
    }
}

pub fn format(dtype: DLDataType) -> Option<&'static CStr> {
    TYPES.iter().find(|known| known.1 == dtype)?.2
}

/// The type of a buffer's items, if they are plain numbers in this machine's byte order.
pub fn from_format(format: &CStr, item_size: usize) -> Option<DLDataType> {
    const NATIVE: u8 = if cfg!(target_endian = "little") { b'<' } else { b'>' };

    let letters = match format.to_bytes() {
        [b'@' | b'=' | NATIVE, letters @ ..] | letters => letters,
    };
    let code = match letters {
        // ctypes gives this format to unions and packed structures of any size.
        b"B" if item_size != 1 => return None,
        b"?" => Code::BOOL,
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Code::INT,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => Code::UINT,
        [b'e' | b'f' | b'd'] => Code::FLOAT,
        b"Zf" | b"Zd" => Code::COMPLEX,
        _ => return None,
    };
    Some(DLDataType::scalar(code, item_size.checked_mul(8)?.try_into().ok()?))
}

/// Whether items of this format hold references to Python objects.
pub fn holds_objects(format: &CStr) -> bool {
    // The names of fields stand between colons.
    format.to_bytes().split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O'))
}

//! Which bytes a shape and its strides reach.

use dlpark::ffi::DLDataType;

use super::Error;

/// A checked shape, whose reach fits an `isize`.
#[derive(Clone, Debug)]
pub struct Layout {
    pub dtype: DLDataType,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    /// The bytes that negative strides reach below the first element.
    pub before: usize,
    /// The bytes from the first element on; 0 only if there are no elements.
    pub after: usize,
}

impl Layout {
    /// Without `strides`, the layout is row-major.
    pub fn new(dtype: DLDataType, shape: &[i64], strides: Option<&[i64]>) -> Result<Self, Error> {
        let invalid = |why| Error::InvalidLayout { shape: shape.to_vec(), why };
        let too_large = || invalid("it is too large to address");
        let bits = i128::from(dtype.bits) * i128::from(dtype.lanes);
        if bits == 0 {
            return Err(invalid("its elements have no bits"));
        }
        if shape.iter().any(|&len| len < 0) {
            return Err(invalid("an axis has a negative length"));
        }
        // Consumers count axes in an `i32` and elements in an `i64`, even where strides are zero.
        let count = shape.iter().try_fold(1i64, |count, &len| count.checked_mul(len.max(1)));
        if count.is_none() || i32::try_from(shape.len()).is_err() {
            return Err(too_large());
        }
        let strides = match strides {
            Some(strides) if strides.len() == shape.len() => strides.to_vec(),
            Some(_) => return Err(invalid("there must be one stride for each axis")),
            None => row_major(shape),
        };
        let (before, after) = reach(shape, &strides, bits).ok_or_else(too_large)?;
        Ok(Self { dtype, shape: shape.to_vec(), strides, before, after })
    }
}

fn row_major(shape: &[i64]) -> Vec<i64> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1);
    }
    strides
}

/// Counts in bits, because elements of less than a byte are packed.
fn reach(shape: &[i64], strides: &[i64], bits: i128) -> Option<(usize, usize)> {
    if shape.contains(&0) {
        return Some((0, 0));
    }
    let (mut before, mut after) = (0i128, 1i128);
    for (&len, &stride) in shape.iter().zip(strides) {
        let side = if stride < 0 { &mut before } else { &mut after };
        *side = side.checked_add(i128::from(len - 1) * i128::from(stride).abs())?;
    }
    let bytes =
        |elements: i128| isize::try_from(elements.checked_mul(bits)?.checked_add(7)? / 8).ok();
    let (before, after) = (bytes(before)?, bytes(after)?);
    before.checked_add(after).map(|_| (before.unsigned_abs(), after.unsigned_abs()))
}

use std::sync::Arc;

use tensalloc::adapters::dlpack::dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLTensor,
};
use tensalloc::adapters::dlpack::dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use tensalloc::adapters::dlpack::{Error, Tensor};
use tensalloc::storage::{self, Access, DropQueue, Stream};
use tensalloc::{Device, Storage};

type Legacy = DLManagedTensor;
type Versioned = DLManagedTensorVersioned;

const I32: DLDataType = DLDataType::of::<i32>();

fn six() -> Storage {
    Storage::from_slice(&[0, 1, 2, 3, 4, 5]).unwrap()
}

/// Another framework's six `i32`s. Each tensor that it hands out holds a count of the `Arc`.
struct Producer {
    data: Storage,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

impl Producer {
    fn new(shape: &[i64], strides: &[i64]) -> Arc<Self> {
        Arc::new(Self { data: six(), shape: shape.to_vec(), strides: strides.to_vec() })
    }

    fn produce<M: ManagedTensorBase>(self: &Arc<Self>, edit: impl FnOnce(&mut M)) -> Managed<M> {
        unsafe extern "C" fn delete<M: ManagedTensorBase>(managed: *mut M) {
            // SAFETY: the box and the count that are leaked below.
            drop(unsafe { Arc::from_raw(Box::from_raw(managed).manager_ctx().cast::<Producer>()) });
        }
        let tensor = DLTensor {
            data: self.data.as_ptr().cast(),
            device: DLDevice::CPU,
            ndim: self.shape.len() as i32,
            dtype: I32,
            shape: self.shape.as_ptr().cast_mut(),
            strides: self
                .strides
                .first()
                .map_or(std::ptr::null(), |_| self.strides.as_ptr())
                .cast_mut(),
            byte_offset: 0,
        };
        let context = Arc::into_raw(Arc::clone(self)).cast_mut().cast();
        let mut managed = Box::new(M::from_parts(tensor, context, Some(delete::<M>)));
        edit(&mut managed);
        // SAFETY: the count keeps the shape and strides.
        unsafe { Managed::from_raw(Box::into_raw(managed)) }.unwrap()
    }

    fn import<M: ManagedTensorBase>(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut M),
    ) -> Result<Tensor, Error> {
        // SAFETY: each description is true, or is refused, or is of memory that is never touched.
        unsafe { Tensor::import(self.produce(edit)) }
    }
}

#[test]
fn a_read_only_export_pins_the_storage_and_outlives_the_tensor() {
    let mut storage = six();
    let managed = Tensor::strided(storage.clone(), I32, &[2, 2], &[2, 1], 8).unwrap().export();
    assert_eq!(managed.flags(), DlpackFlags::READ_ONLY);
    assert!(storage.as_slice::<i32>().is_ok() && storage.resize(0).is_err());

    let weak = storage.downgrade();
    drop(storage);
    let seen = managed.validate_export().unwrap();
    assert_eq!((seen.shape(), seen.strides()), (&[2, 2][..], Some(&[2, 1][..])));
    assert_eq!((seen.device(), seen.byte_offset()), (DLDevice::CPU, 0));
    // SAFETY: the export keeps the memory, and nothing writes it.
    assert_eq!(unsafe { seen.cpu_slice::<i32>() }.unwrap(), [2, 3, 4, 5]);
    std::thread::spawn(move || drop(managed)).join().unwrap();
    assert!(weak.upgrade().is_none());
}

#[test]
fn a_writable_export_shuts_safe_code_out_until_its_deleter_runs() {
    fn check<M: ManagedTensorBase>() {
        let mut tensor = Tensor::new(six(), I32, &[6]).unwrap();
        let other = tensor.storage().clone();
        assert!(matches!(tensor.export_mut::<M>(), Err(Error::Storage(_))));
        drop(other);

        let mut managed = tensor.export_mut::<M>().unwrap();
        assert!(matches!(tensor.storage().as_slice::<i32>(), Err(storage::Error::OthersMayWrite)));
        // SAFETY: the export is writable, and nothing else uses the memory.
        unsafe { managed.validate_mut().unwrap().cpu_slice_mut::<i32>().unwrap()[5] = 9 };
        drop(managed);
        assert_eq!(tensor.storage().as_slice::<i32>().unwrap(), [0, 1, 2, 3, 4, 9]);
    }
    check::<Legacy>();
    check::<Versioned>();
}

#[test]
fn a_tensor_must_lie_within_its_storage() {
    let strided = |shape: &[i64], strides: &[i64], offset| {
        Tensor::strided(six(), I32, shape, strides, offset)
    };
    assert!(strided(&[6], &[-1], 20).is_ok() && strided(&[1000, 6], &[0, 1], 0).is_ok());
    assert!(strided(&[], &[], 20).is_ok());
    assert!(matches!(strided(&[], &[], 21), Err(Error::OutOfBounds { end: 25, .. })));
    assert!(matches!(strided(&[6], &[-1], 16), Err(Error::OutOfBounds { start: -4, .. })));
    assert!(matches!(strided(&[1], &[1], usize::MAX), Err(Error::OutOfBounds { .. })));
    let invalid: [(&[i64], &[i64]); 5] = [
        (&[-1], &[1]),
        (&[2], &[]),
        (&[2], &[i64::MIN]),
        (&[i64::MAX], &[i64::MAX]),
        (&[i64::MAX, 2], &[0, 0]),
    ];
    for (shape, strides) in invalid {
        assert!(matches!(strided(shape, strides, 0), Err(Error::InvalidLayout { .. })));
    }

    let fp4 = DLDataType::scalar(DLDataTypeCode::FLOAT4_E2M1FN, 4);
    assert!(Tensor::new(six(), fp4, &[48]).is_ok() && Tensor::new(six(), fp4, &[49]).is_err());
    let empty = Tensor::new(six(), I32, &[3, 0, 2]).unwrap().export();
    assert!(empty.validate_export().unwrap().data_ptr().is_null());
}

#[test]
fn an_import_calls_the_deleter_with_its_last_view() {
    fn check<M: ManagedTensorBase>() {
        let producer = Producer::new(&[2, 3], &[]);
        let tensor = producer.import::<M>(|_| {}).unwrap();
        assert_eq!(
            (tensor.dtype(), tensor.shape(), tensor.strides()),
            (I32, &[2, 3][..], &[3, 1][..])
        );
        let view = tensor.into_storage().view(4..).unwrap();
        assert_eq!((view.as_ptr().addr(), view.len()), (producer.data.as_ptr().addr() + 4, 20));
        assert_eq!((view.access(), Arc::strong_count(&producer)), (Access::Shared, 2));
        drop(view);
        assert_eq!(Arc::strong_count(&producer), 1);
    }
    check::<Legacy>();
    check::<Versioned>();
}

#[test]
fn an_import_spans_what_negative_strides_reach() {
    let producer = Producer::new(&[2, 2], &[-3, 1]);
    let tensor = producer.import(|m: &mut Legacy| m.dl_tensor.byte_offset = 16).unwrap();
    // SAFETY: nothing writes the memory.
    let span = unsafe { tensor.storage().as_slice_unchecked::<i32>() };
    assert_eq!(span.unwrap(), [1, 2, 3, 4, 5]);
    assert_eq!(tensor.offset(), 12);
    let first = tensor.export().validate().unwrap().data_ptr();
    assert_eq!(first.addr(), producer.data.as_ptr().addr() + 16);
}

#[test]
fn an_import_keeps_its_read_only_flag_and_its_device() {
    let producer = Producer::new(&[6], &[1]);
    let mut read_only =
        producer.import(|m: &mut Versioned| m.flags = DlpackFlags::READ_ONLY).unwrap();
    assert!(matches!(
        read_only.export_mut::<Legacy>(),
        Err(Error::Storage(storage::Error::ReadOnly))
    ));

    let on_gpu =
        producer.import(|m: &mut Versioned| m.dl_tensor.device = DLDevice::cuda(3)).unwrap();
    assert_eq!(on_gpu.storage().device(), Device::Cuda(3));
    assert_eq!(on_gpu.export().validate().unwrap().device(), DLDevice::cuda(3));

    let empty = Producer::new(&[0, 4], &[])
        .import(|m: &mut Legacy| m.dl_tensor.data = std::ptr::null_mut());
    assert!(empty.unwrap().storage().is_empty());
}

#[test]
fn a_refused_import_is_still_deleted() {
    let faults: [fn(&mut Versioned); 8] = [
        |m| m.dl_tensor.data = std::ptr::null_mut(),
        |m| m.dl_tensor.shape = std::ptr::null_mut(),
        |m| m.dl_tensor.ndim = -1,
        |m| m.dl_tensor.byte_offset = u64::MAX,
        |m| m.dl_tensor.dtype.lanes = 0,
        |m| m.dl_tensor.device.device_type = DLDeviceType::METAL,
        |m| m.dl_tensor.device = DLDevice::cuda(-1),
        |m| (m.dl_tensor.dtype.bits, m.flags) = (4, DlpackFlags::IS_SUBBYTE_TYPE_PADDED),
    ];
    let producer = Producer::new(&[6], &[1]);
    for fault in faults {
        assert!(producer.import(fault).is_err());
        assert_eq!(Arc::strong_count(&producer), 1);
    }
}

#[test]
fn a_deleter_can_wait_for_the_right_thread() {
    static QUEUE: DropQueue = DropQueue::new(|| {});
    let producer = Producer::new(&[6], &[1]);
    for ndim in [1, -1] {
        let managed = producer.produce(|m: &mut Legacy| m.dl_tensor.ndim = ndim);
        // SAFETY: the description is true, or is refused.
        drop(unsafe { Tensor::import_with(managed, Stream::DEFAULT, Some(&QUEUE)) });
    }
    assert_eq!(Arc::strong_count(&producer), 3);
    assert_eq!((QUEUE.drain(), Arc::strong_count(&producer)), (2, 1));
}

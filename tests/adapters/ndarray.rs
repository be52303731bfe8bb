use ndarray::{Array, ShapeBuilder, array, s};
use tensalloc::adapters::ndarray::Error;
use tensalloc::{Storage, storage};

#[test]
fn views_read_and_write_the_storage_itself() {
    let mut storage = Storage::from_slice(&[1, 2, 3, 4, 5, 6]).unwrap();
    assert_eq!(storage.as_array::<i32, _>((2, 3).f()).unwrap(), array![[1, 3, 5], [2, 4, 6]]);
    storage.as_array_mut::<i32, _>((2, 3)).unwrap().column_mut(1).fill(0);
    assert_eq!(storage.as_slice::<i32>().unwrap(), [1, 0, 3, 4, 0, 6]);
}

#[test]
fn views_obey_the_shape_and_the_storages_rules() {
    let mut storage = Storage::zeroed(24).unwrap();
    let too_many = storage.as_array::<f32, _>((2, 4));
    assert!(matches!(too_many, Err(Error::Shape { asked: Some(8), available: 6, .. })));
    let overflow = storage.as_array::<f32, _>((usize::MAX, 2));
    assert!(matches!(overflow, Err(Error::Shape { asked: None, .. })));

    let broadcast = (5, 6).strides((0, 1));
    assert!(storage.as_array::<f32, _>(broadcast).is_ok());
    assert!(matches!(storage.as_array_mut::<f32, _>(broadcast), Err(Error::Shape { .. })));

    let _other = storage.clone();
    let shared = storage.as_array_mut::<f32, _>(6);
    assert!(matches!(shared, Err(Error::Storage(storage::Error::NotUnique { .. }))));
}

#[test]
fn an_owned_array_of_any_layout_comes_back_in_place() {
    let whole = || Array::from_shape_fn((4, 6), |(row, column)| (10 * row + column) as u16);
    let slices = [s![.., ..], s![1.., 2..5], s![..;-1, ..], s![1..;-2, 1..;-3], s![2..2, ..;-1]];
    let arrays = slices.map(|slice| whole().slice_move(slice));
    for array in arrays.into_iter().chain([whole().reversed_axes()]) {
        let (expected, first) = (array.clone(), array.as_ptr());
        let (mut storage, shape) = Storage::from_array(array).unwrap();
        let view = storage.as_array_mut::<u16, _>(shape).unwrap();
        assert_eq!(view, expected);
        assert!(view.is_empty() || view.as_ptr() == first);
    }
}

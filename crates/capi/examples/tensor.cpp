// A standard allocator, and a tensor type that owns a storage, on the GPU if there is one.
//
//     c++ tensor.cpp -I../include -L../../../target/release -ltensalloc

#include <algorithm>
#include <iostream>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <stdexcept>
#include <vector>

#include <tensalloc.h>

namespace {

// Puts any standard container on tensalloc's heap.
template <class T> struct Allocator {
    using value_type = T;

    Allocator() = default;
    template <class U> Allocator(const Allocator<U> &) {}

    T *allocate(size_t count) {
        if (count > std::numeric_limits<size_t>::max() / sizeof(T)) throw std::bad_alloc();
        void *block = tensalloc_alloc(count * sizeof(T), std::max<size_t>(alignof(T), 64));
        if (!block) throw std::bad_alloc();
        return static_cast<T *>(block);
    }
    void deallocate(T *block, size_t) { tensalloc_free(block); }

    template <class U> bool operator==(const Allocator<U> &) const { return true; }
    template <class U> bool operator!=(const Allocator<U> &) const { return false; }
};

using Vector = std::vector<float, Allocator<float>>;

struct Error : std::runtime_error {
    tensalloc_status status;
    explicit Error(tensalloc_status status) : runtime_error(tensalloc_last_error()), status(status) {}
};

void check(tensalloc_status status) {
    if (status != TENSALLOC_OK) throw Error(status);
}

class Tensor {
public:
    // Takes the vector over, without a copy. It is deleted with the last reference.
    explicit Tensor(Vector values) : count_(values.size()) {
        std::unique_ptr<Vector> owner(new Vector(std::move(values)));
        auto release = [](void *vector) { delete static_cast<Vector *>(vector); };
        tensalloc_storage *storage;
        check(tensalloc_storage_foreign(TENSALLOC_HOST, nullptr, owner->data(), bytes(), 0, release,
                                     owner.get(), &storage));
        owner.release();
        storage_.reset(storage);
    }

    Tensor to(tensalloc_device device) const {
        tensalloc_storage *storage;
        check(tensalloc_storage_new(device, nullptr, bytes(), 0, TENSALLOC_UNINITIALIZED, &storage));
        Tensor copy(storage, count_);
        check(tensalloc_storage_copy_from(storage, storage_.get()));
        return copy;
    }

    Tensor slice(size_t first, size_t count) const {
        tensalloc_storage *view;
        check(tensalloc_storage_view(storage_.get(), first * sizeof(float), count * sizeof(float), &view));
        return Tensor(view, count);
    }

    float sum() const {
        Tensor host = to(TENSALLOC_HOST);
        auto *values = static_cast<const float *>(tensalloc_storage_data(host.storage_.get()));
        return std::accumulate(values, values + count_, 0.0f);
    }

private:
    struct Release {
        void operator()(tensalloc_storage *storage) const { tensalloc_storage_release(storage); }
    };

    Tensor(tensalloc_storage *storage, size_t count) : storage_(storage), count_(count) {}
    size_t bytes() const { return count_ * sizeof(float); }

    std::unique_ptr<tensalloc_storage, Release> storage_;
    size_t count_;
};

} // namespace

int main() {
    Vector values(1000);
    std::iota(values.begin(), values.end(), 0.0f);
    Tensor tensor(std::move(values));
    try {
        tensor = tensor.to(TENSALLOC_CUDA(0));
        std::cout << "on the GPU\n";
    } catch (const Error &error) {
        if (error.status != TENSALLOC_NO_DEVICE) throw;
        std::cout << "on the host: " << error.what() << '\n';
    }
    std::cout << "sum = " << tensor.slice(1, 100).sum() << '\n';
}

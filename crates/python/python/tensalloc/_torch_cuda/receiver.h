// PyTorch's own allocator, with the means to use tensors that a process with tensalloc has sent.
#pragma once

#include <c10/cuda/CUDAFunctions.h>

#include <cstring>
#include <string_view>

#include "forwarder.h"
#include "pools.h"

namespace tensalloc {

class Receiver : public Forwarder {
  public:
    using Forwarder::Forwarder;

    std::shared_ptr<void> getIpcDevPtr(string handle) override {
        if (!handle.starts_with(PREFIX)) return native.getIpcDevPtr(std::move(handle));
        Ticket ticket;
        TORCH_CHECK(handle.size() == PREFIX.size() + sizeof ticket,
                    "tensalloc: the handle is damaged");
        std::memcpy(&ticket, handle.data() + PREFIX.size(), sizeof ticket);
        uint64_t address;
        Mapping *mapping;
        check(pools->map_shared(c10::cuda::current_device(), &ticket, &address, &mapping));
        return {reinterpret_cast<void *>(address),
                [mapping](void *) { pools->unmap_shared(mapping); }};
    }

    // A plain copy cannot reach mapped memory on a GPU that is no peer.
    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                            cudaStream_t stream, bool are_peers) override {
        if (to_device != from_device && !are_peers)
            return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
        return native.memcpyAsync(to, to_device, from, from_device, size, stream, are_peers);
    }

  protected:
    static string handle_of(const Ticket &ticket) {
        return string(PREFIX).append(reinterpret_cast<const char *>(&ticket), sizeof ticket);
    }

  private:
    // Starts a handle of ours, and has its format's version. __init__.py looks for it too.
    static constexpr std::string_view PREFIX = "tensalloc1";
};

} // namespace tensalloc

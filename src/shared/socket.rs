//! Bytes and a descriptor over a Unix stream socket.

use core::ffi::c_int;
use core::mem::{self, MaybeUninit};
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

/// The kernel puts the peer's credentials and security label before the descriptor, if the socket's
/// options ask for them. A label is seldom over 255 bytes.
const CONTROL_BYTES: usize = 512;

/// A descriptor of the sending process, on a socket that has `SO_PASSPIDFD` (Linux 6.5).
const SCM_PIDFD: c_int = 4;

/// Sends `bytes`, which are few. They are one packet to the kernel, so they go whole or not at all.
pub fn send(socket: &UnixStream, bytes: &[u8], descriptor: Option<BorrowedFd>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    retry_on_intr(|| sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// What is next in a socket, and still there.
#[derive(Default)]
pub struct Peeked {
    /// Zero once the other end has closed.
    pub len: usize,
    pub descriptor: Option<OwnedFd>,
    /// The kernel had a descriptor to give, and could not.
    pub withheld: bool,
}

/// Copies the next bytes to `bytes`, and the first descriptor that comes with them.
///
/// It calls libc, because rustix neither shows nor closes a process descriptor.
pub fn peek(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<Peeked> {
    // Words, for the alignment of `cmsghdr`.
    let mut control = [0usize; CONTROL_BYTES / size_of::<usize>()];
    let mut data = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: zeros are a header with no buffers.
    let mut header: libc::msghdr = unsafe { mem::zeroed() };
    (header.msg_iov, header.msg_iovlen) = (&raw mut data, 1);
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), CONTROL_BYTES as _);

    let flags = libc::MSG_PEEK | libc::MSG_CMSG_CLOEXEC;
    let len = loop {
        // SAFETY: the header describes the two buffers above.
        let received = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, flags) };
        match usize::try_from(received).map_err(|_| io::Error::last_os_error()) {
            Ok(len) => break len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // The other end closed with bytes unread. All that it had sent has been received.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {
                return Ok(Peeked::default());
            }
            Err(error) => return Err(error),
        }
    };
    // SAFETY: the call has just filled it in.
    let descriptor = unsafe { take_descriptors(&header) };
    Ok(Peeked { len, descriptor, withheld: header.msg_flags & libc::MSG_CTRUNC != 0 })
}

/// Returns the first descriptor that the peer sent, and closes every other that came.
///
/// # Safety
///
/// `recvmsg` filled in `header` and its aligned buffer, and nothing owns the descriptors yet.
unsafe fn take_descriptors(header: &libc::msghdr) -> Option<OwnedFd> {
    let mut first = None;
    // SAFETY: the caller's contract. The kernel states no length that passes the buffer's end.
    unsafe {
        let mut message = libc::CMSG_FIRSTHDR(header);
        while !message.is_null() {
            let libc::cmsghdr { cmsg_len, cmsg_level, cmsg_type, .. } = *message;
            if cmsg_level == libc::SOL_SOCKET && matches!(cmsg_type, libc::SCM_RIGHTS | SCM_PIDFD) {
                #[allow(clippy::unnecessary_cast, reason = "the type varies with the libc")]
                let count = (cmsg_len as usize - libc::CMSG_LEN(0) as usize) / size_of::<c_int>();
                let numbers = libc::CMSG_DATA(message).cast::<c_int>();
                // In place of a process descriptor that it cannot make, the kernel puts an error.
                for number in (0..count).map(|nth| numbers.add(nth).read()).filter(|&n| n >= 0) {
                    let descriptor = OwnedFd::from_raw_fd(number);
                    if cmsg_type == libc::SCM_RIGHTS {
                        first.get_or_insert(descriptor);
                    }
                }
            }
            message = libc::CMSG_NXTHDR(header, message);
        }
    }
    first
}

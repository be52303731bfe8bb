//! Sending a block to another process.
//!
//! CUDA's plain IPC handles do not cover mapped memory. That travels as a file descriptor for each handle,
//! so a process that shares a block serves them on a Unix socket. A [`Ticket`] names the socket and the
//! block. Like a plain handle, it is a few bytes that any number of processes can open while the block lives.
//!
//! The receiver sends the ticket. The sender answers with each handle's first and last address and its
//! descriptor, and then with two zeros.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{ptr, thread};

use bytemuck::{Pod, Zeroable};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::rand::{GetRandomFlags, getrandom};
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::{Context, Imported};
use tensalloc::storage::Error;

/// A forked child of a sender that has died keeps the socket open, and never answers.
const PATIENCE: Duration = Duration::from_secs(60);

/// The socket's name, which any process can list; a secret of two words; and the block's address.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ticket([u64; 4]);

// SAFETY: it is transparently an array of integers.
unsafe impl Zeroable for Ticket {}
// SAFETY: as above.
unsafe impl Pod for Ticket {}

impl Ticket {
    fn socket(self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tensalloc-gpu-{:016x}", self.0[0]))
    }

    fn address(self) -> u64 {
        self.0[3]
    }

    fn for_block(self, address: u64) -> Self {
        Self([self.0[0], self.0[1], self.0[2], address])
    }
}

fn failed(doing: &str, error: io::Error) -> Error {
    Error::Backend(format!("cannot {doing}: {error}").into())
}

/// A ticket for a live block of `pool`. The first call starts the server.
pub fn share(pool: &Pool, pointer: *const u8) -> Result<Ticket, Error> {
    static SERVER: Mutex<Option<Ticket>> = Mutex::new(None);

    // So that a device that cannot share fails here, and not in the receiver. So does a forked child.
    pool.export(pointer, 0)?;
    let mut server = SERVER.lock().unwrap_or_else(PoisonError::into_inner);
    let ticket = match *server {
        Some(ticket) => ticket,
        None => *server.insert(listen().map_err(|error| failed("serve GPU memory", error))?),
    };
    Ok(ticket.for_block(pointer.addr() as u64))
}

fn listen() -> io::Result<Ticket> {
    let mut ticket = Ticket::zeroed();
    retry_on_intr(|| getrandom(bytemuck::bytes_of_mut(&mut ticket), GetRandomFlags::empty()))?;
    let listener = UnixListener::bind_addr(&ticket.socket()?)?;
    let named = || thread::Builder::new().name("tensalloc-share".into());
    named().spawn(move || {
        for accepted in listener.incoming() {
            match accepted {
                // A thread each, so that a stopped receiver holds up no other. It sees any failure as
                // the socket's end.
                Ok(socket) => drop(named().spawn(move || serve(socket, ticket))),
                // The process is out of descriptors, for now.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    })?;
    Ok(ticket)
}

fn serve(mut socket: UnixStream, ours: Ticket) -> Option<()> {
    let mut shown = Ticket::zeroed();
    socket.set_read_timeout(Some(PATIENCE)).ok()?;
    socket.read_exact(bytemuck::bytes_of_mut(&mut shown)).ok()?;
    let (address, mut offset) = (shown.address(), 0);
    let pointer = ptr::without_provenance(address as usize);
    let pool = Pool::owning(pointer).filter(|_| shown.0 == ours.for_block(address).0)?;
    while let Some((range, descriptor)) = pool.export(pointer, offset).ok()? {
        offset = (range.end - address) as usize;
        send(&socket, range, &[descriptor.as_fd()]).ok()?;
    }
    send(&socket, 0..0, &[]).ok()
}

fn send(socket: &UnixStream, range: Range<u64>, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let words = [range.start, range.end];
    let bytes = [IoSlice::new(bytemuck::bytes_of(&words))];
    retry_on_intr(|| sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// The next handle, or `None` after the last.
fn receive(socket: &UnixStream) -> io::Result<Option<(Range<u64>, OwnedFd)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut words) = (RecvAncillaryBuffer::new(&mut space), [0u64; 2]);
    let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut words))];
    let received =
        retry_on_intr(|| recvmsg(socket, &mut bytes, &mut control, RecvFlags::CMSG_CLOEXEC))?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    match (received.bytes == size_of_val(&words), words, descriptor) {
        (false, ..) => {
            Err(io::Error::other("its sender has freed it, or has no file descriptor left"))
        }
        (true, [0, 0], _) => Ok(None),
        (true, [start, end], Some(descriptor)) => Ok(Some((start..end, descriptor))),
        (true, _, None) => Err(io::Error::other("this process has no file descriptor left")),
    }
}

/// Maps the block of a ticket for the GPU with this ordinal, and says where it starts.
pub fn map(ordinal: u16, ticket: &Ticket) -> Result<(Imported, u64), Error> {
    let connect = || {
        let mut socket = UnixStream::connect_addr(&ticket.socket()?)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.write_all(bytemuck::bytes_of(ticket)).map(|()| socket)
    };
    let reach =
        "reach the process that sent a GPU tensor, which must still run, in this network namespace";
    let (socket, context) =
        (connect().map_err(|error| failed(reach, error))?, Context::open(ordinal)?);
    let (mut handles, mut first) = (Vec::new(), ticket.address());
    while let Some((range, descriptor)) =
        receive(&socket).map_err(|error| failed("receive a GPU tensor", error))?
    {
        handles.push(context.import(descriptor.as_fd(), (range.end - range.start) as usize)?);
        first = first.min(range.start);
    }
    let imported = Imported::map(context, handles)?;
    let block = imported.start().0 + (ticket.address() - first);
    Ok((imported, block))
}

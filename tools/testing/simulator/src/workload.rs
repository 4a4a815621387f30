// SPDX-License-Identifier: GPL-2.0

//! Random work for two RC QPs.

use crate::prelude::*;

/// What one side starts with, and posts.
#[derive(Debug, Default)]
pub(crate) struct Side {
    pub(crate) memory: Memory,
    pub(crate) sends: Vec<(Request, Span)>,
    pub(crate) receives: Vec<Span>,
}

/// A request of the first side that must fail.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mistake {
    pub(crate) index: usize,
    /// The status of the request.
    pub(crate) status: Status,
    /// The status of the receive that reports it, if one does.
    pub(crate) receive: Option<Status>,
    /// Whether the responder goes to ERR.
    pub(crate) remote: bool,
}

/// The work of both sides. With a mistake, only the first side sends.
#[derive(Debug, Default)]
pub(crate) struct Workload {
    pub(crate) sides: [Side; 2],
    pub(crate) mistake: Option<Mistake>,
}

impl Workload {
    pub(crate) fn new(rng: &mut Rng, mtu: Mtu) -> Self {
        let mut workload = Self::default();
        let erroneous = rng.chance(25);
        // Most messages are short, to keep schedules cheap. Some outgrow the send window.
        let (packets, requests) = match mtu.bytes() {
            256 if rng.chance(2) => (600, 3),
            256 => (rng.pick(&[1, 3, 8, 20]), rng.pick(&[4, 10, 24])),
            512 => (4, 10),
            _ => (3, 5),
        };
        for _ in 0..2 {
            workload.sides.swap(0, 1);
            let [local, remote] = &mut workload.sides;
            let area = remote.memory.alloc(&rng.bytes(mtu.span(packets)));
            let mut author = Author {
                rng,
                mtu,
                local,
                remote,
                area,
                reads: Vec::new(),
                changed: None,
            };
            for _ in 0..author.rng.between(u32::from(!erroneous), requests) {
                author.request();
            }
            if erroneous {
                workload.mistake = Some(author.mistake());
                break;
            }
        }
        workload
    }
}

/// Writes the requests of one side.
struct Author<'a> {
    rng: &'a mut Rng,
    mtu: Mtu,
    local: &'a mut Side,
    remote: &'a mut Side,
    /// The remote memory that all one-sided requests share, so that their order shows.
    area: Span,
    /// The sources of the READs since the last fence.
    reads: Vec<Span>,
    /// The change that made a key valid, until that key is invalidated.
    changed: Option<KeyChange>,
}

impl Author<'_> {
    /// Returns a length, often at the edge of a packet.
    fn len(&mut self) -> u32 {
        let edge = self
            .mtu
            .span(self.rng.between(0, self.mtu.packets(self.area.len)));
        let any = self.rng.between(0, self.area.len);
        let lens = [any, any, any % 64, edge, edge + 1, edge.saturating_sub(1)];
        self.rng.pick(&lens).min(self.area.len)
    }

    fn target(&mut self, len: u32) -> Span {
        let offset = self.rng.between(0, self.area.len - len);
        self.area.skip(offset).take(len)
    }

    fn cell(&mut self) -> Span {
        self.area.skip(8 * self.rng.between(0, 2)).take(8)
    }

    fn buffer(&mut self, len: u32) -> Span {
        let buffer = self.local.memory.alloc(&self.rng.bytes(len));
        match self.changed {
            Some(KeyChange::Register(grant)) => Span {
                key: Rkey(grant.key.0),
                ..buffer
            },
            _ => buffer,
        }
    }

    fn receive(&mut self, len: u32) -> &mut Span {
        let buffer = self.remote.memory.alloc(&vec![0xee; len as usize]);
        self.remote.receives.push(buffer);
        self.remote.receives.last_mut().unwrap()
    }

    fn immediate(&mut self) -> [u8; 4] {
        (self.rng.bits() as u32).to_be_bytes()
    }

    fn post(&mut self, work: Work, buffer: Span) {
        let (changes, solicits) = match work {
            Work::Message(Body::Write { target, immediate }) => (target, immediate.is_some()),
            Work::Message(Body::Atomic(target, _)) => (target, false),
            other => (
                Span::default(),
                matches!(other, Work::Message(Body::Send(_))),
            ),
        };
        // Without a fence, what an earlier READ returns would not be defined.
        let end = |span: &Span| span.addr + u64::from(span.len);
        let overlaps = |read: &Span| read.addr < end(&changes) && changes.addr < end(read);
        let fence = self.reads.iter().any(overlaps) || self.rng.chance(5);
        if fence {
            self.reads.clear();
        }
        if let Work::Message(Body::Read(source)) = work {
            self.reads.push(source);
        }
        let request = Request {
            work,
            len: buffer.len,
            fence,
            solicited: solicits && self.rng.chance(30),
        };
        self.local.sends.push((request, buffer));
    }

    fn request(&mut self) {
        let len = self.len();
        let (body, len) = match self.rng.between(0, 15) {
            0..=2 => (self.send(len), len),
            3..=5 => (self.write(len), len),
            6..=9 => (Body::Read(self.target(len)), len),
            10 => (
                Body::Atomic(self.cell(), Atomic::FetchAdd(self.rng.bits())),
                8,
            ),
            11 => (self.compare_swap(), 8),
            12 => {
                let data = u64::from(self.rng.between(0, 1)).to_ne_bytes();
                (Body::Atomic(self.cell(), Atomic::Write(data)), 0)
            }
            13 => {
                let flush = Flush {
                    placement: 1,
                    selectivity: self.rng.pick(&[0, 1]),
                };
                (Body::Flush(self.target(len), flush), 0)
            }
            _ => return self.change_key(),
        };
        let buffer = self.buffer(len);
        self.post(Work::Message(body), buffer);
    }

    fn send(&mut self, len: u32) -> Body {
        let spare = self.rng.pick(&[0, 9]);
        self.receive(len + spare);
        Body::Send(match self.rng.between(0, 3) {
            0 => Notice::Immediate(self.immediate()),
            1 => Notice::Invalidate(self.remote.memory.grant(self.area, Access::REMOTE).key),
            _ => Notice::None,
        })
    }

    fn write(&mut self, len: u32) -> Body {
        let immediate = self.rng.chance(35).then(|| self.immediate());
        if immediate.is_some() {
            self.receive(4);
        }
        let target = self.target(len);
        Body::Write { target, immediate }
    }

    /// Compares with the cell's first value, or with one that other atomics store.
    fn compare_swap(&mut self) -> Body {
        let cell = self.cell();
        let compare = self.rng.pick(&[0, 1, self.remote.memory.value(cell)]);
        let swap = self.rng.pick(&[0, 1]);
        Body::Atomic(cell, Atomic::CompareSwap { compare, swap })
    }

    fn change_key(&mut self) {
        let key = self.local.memory.unused_key();
        let change = match self.changed {
            Some(KeyChange::Register(grant)) => KeyChange::Invalidate(Rkey(grant.key.0)),
            Some(KeyChange::Bind(bind)) => KeyChange::Invalidate(bind.key),
            _ if self.rng.chance(70) => Memory::registration(key),
            _ => KeyChange::Bind(Bind {
                window: key,
                key,
                region: Lkey(KEY.0),
                access: Access::REMOTE_READ,
                addr: crate::memory::BASE,
                len: 8,
            }),
        };
        self.changed = Some(change);
        self.post(Work::Local(change), Span::default());
    }

    /// Returns `span` under a key that ends somewhere before it does.
    fn cut(rng: &mut Rng, memory: &mut Memory, span: Span) -> Span {
        let covered = span.take(rng.between(0, span.len - 1));
        let key = memory
            .grant(covered, Access::REMOTE | Access::LOCAL_WRITE)
            .key;
        Span { key, ..span }
    }

    /// Posts a wrong request, and some that must then be flushed.
    fn mistake(&mut self) -> Mistake {
        let index = self.local.sends.len();
        let len = self.len().max(1);
        let mut buffer = self.buffer(len);
        let remote = self.rng.chance(65);
        let (work, status, receive) = match remote {
            true => self.remote_mistake(&mut buffer),
            false => self.local_mistake(&mut buffer),
        };
        self.post(work, buffer);
        // A READ's buffer is checked late, so requests after it might be executed.
        if remote || !matches!(work, Work::Message(Body::Read(_))) {
            for _ in 0..self.rng.between(0, 3) {
                self.request();
            }
        }
        Mistake {
            index,
            status,
            receive,
            remote,
        }
    }

    fn local_mistake(&mut self, buffer: &mut Span) -> (Work, Status, Option<Status>) {
        *buffer = Self::cut(self.rng, &mut self.local.memory, *buffer);
        let body = match self.rng.between(0, 4) {
            0 => self.send(buffer.len),
            1 => self.write(buffer.len),
            2 => Body::Read(self.target(buffer.len)),
            3 => {
                return (
                    Work::Invalid(Cause::BadOpcode),
                    Status::LocalQpOperation,
                    None,
                )
            }
            _ => {
                return (
                    Work::Local(KeyChange::Invalidate(BAD_KEY)),
                    Status::Bind,
                    None,
                )
            }
        };
        (Work::Message(body), Status::LocalProtection, None)
    }

    fn remote_mistake(&mut self, buffer: &mut Span) -> (Work, Status, Option<Status>) {
        use Status as S;

        let len = buffer.len;
        let target = self.target(len);
        let target = Self::cut(self.rng, &mut self.remote.memory, target);
        let write = |immediate| Body::Write { target, immediate };
        let send = Body::Send(Notice::None);
        let (body, status, receive) = match self.rng.between(0, 6) {
            0 => (Body::Read(target), S::RemoteAccess, None),
            1 => (write(None), S::RemoteAccess, None),
            2 => {
                self.receive(4);
                let receive = (len <= self.mtu.bytes()).then_some(S::LocalAccess);
                (write(Some([1; 4])), S::RemoteAccess, receive)
            }
            3 => {
                *buffer = self.buffer(8);
                let body = Body::Atomic(self.area.skip(4).take(8), Atomic::FetchAdd(1));
                (body, S::RemoteInvalidRequest, None)
            }
            4 => {
                let short = self.rng.between(0, len - 1);
                self.receive(short);
                (send, S::RemoteInvalidRequest, Some(S::LocalLength))
            }
            5 => {
                let whole = *self.receive(len);
                let cut = Self::cut(self.rng, &mut self.remote.memory, whole);
                *self.remote.receives.last_mut().unwrap() = cut;
                (send, S::RemoteOperation, Some(S::LocalProtection))
            }
            _ => {
                self.receive(len);
                let body = Body::Send(Notice::Invalidate(BAD_KEY));
                (body, S::RetryExceeded, Some(S::Bind))
            }
        };
        (Work::Message(body), status, receive)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! The words that scenarios are written in.

pub use roxe_simulator::prelude::*;

pub const RC: Attributes = Attributes::RC;
/// The ACK timeout of [`RC`], in nanoseconds.
pub const TIMEOUT: u64 = 4096 << 8;
pub const OK: Status = Status::Success;
pub const SEND: Body = Body::Send(Notice::None);
pub const DATA: Body = Body::ReadResponse(Msn::new(0));
pub const FLUSH: Flush = Flush {
    placement: 1,
    selectivity: 0,
};

/// Creates a QP whose attributes are those of [`RC`] but for the given ones.
macro_rules! qp {
    ($($name:ident: $value:expr),*) => { Qp::new(Attributes { $($name: $value,)* ..RC }) };
}
pub(crate) use qp;

pub fn pair(attributes: Attributes) -> Pair {
    Pair::new(attributes, attributes)
}

pub fn psn(n: i32) -> Psn {
    RC.sq_psn.advance(n as u32)
}

/// Returns the `n` of each run's PSN.
pub fn psns(runs: &[Run]) -> Vec<u32> {
    runs.iter().map(|run| run.psn.since(psn(0))).collect()
}

pub fn write(target: Span) -> Body {
    let immediate = None;
    Body::Write { target, immediate }
}

pub fn write_immediate(target: Span) -> Body {
    let immediate = Some(*b"imm!");
    Body::Write { target, immediate }
}

pub fn add(target: Span) -> Body {
    Body::Atomic(target, Atomic::FetchAdd(1))
}

/// Returns remote memory for a QP whose peer is played by the test.
pub fn remote(len: u32) -> Span {
    let (addr, key) = (0x1000, KEY);
    Span { addr, key, len }
}

pub fn bad(span: Span) -> Span {
    let key = BAD_KEY;
    Span { key, ..span }
}

/// Returns a packet that asks for an ACK.
fn packet(n: i32, body: Body, len: u32, first: bool, last: bool) -> Run {
    Run {
        len,
        first,
        last,
        ack_request: true,
        ..Run::only(psn(n), body)
    }
}

pub fn only(n: i32, body: Body, len: u32) -> Run {
    packet(n, body, len, true, true)
}

pub fn first(n: i32, body: Body) -> Run {
    packet(n, body, 256, true, false)
}

pub fn middle(n: i32, body: Body) -> Run {
    packet(n, body, 256, false, false)
}

pub fn last(n: i32, body: Body, len: u32) -> Run {
    packet(n, body, len, false, true)
}

pub fn aeth(n: i32, syndrome: Syndrome) -> Run {
    only(n, Body::Ack(syndrome, Msn::new(0)), 0)
}

pub fn ack(n: i32) -> Run {
    aeth(n, Syndrome::Ack)
}

pub fn pattern(len: u32) -> Vec<u8> {
    Rng(len.into()).bytes(len)
}

pub trait Script {
    /// Returns `len` bytes of zeros.
    fn zeros(&mut self, len: u32) -> Span;
    /// Posts a request whose buffer holds `pattern(len)`.
    fn send(&mut self, body: Body, len: u32) -> &mut Request;
    fn change(&mut self, change: KeyChange);
    fn post_recv(&mut self, len: u32) -> Span;
    /// Returns what the buffer of the `n`-th request holds.
    fn buffer(&self, n: usize) -> &[u8];
    /// Hands over packets with payloads of `0xa5`, and returns all that the QP then sends.
    fn feed(&mut self, packets: &[Run]) -> Vec<Run>;
    /// The same, for when it sends only ACKs and NAKs.
    fn answers(&mut self, packets: &[Run]) -> Vec<(Psn, Syndrome)>;
    /// Lets time pass, and returns the `n` of each PSN that the QP then sends.
    fn wait(&mut self, nanos: u64) -> Vec<u32>;
}

impl Script for Qp {
    fn zeros(&mut self, len: u32) -> Span {
        self.host.memory.alloc(&vec![0; len as usize])
    }

    fn send(&mut self, body: Body, len: u32) -> &mut Request {
        let buffer = self.host.memory.alloc(&pattern(len));
        self.post(Work::Message(body), buffer)
    }

    fn change(&mut self, change: KeyChange) {
        self.post(Work::Local(change), Span::default());
    }

    fn post_recv(&mut self, len: u32) -> Span {
        let buffer = self.zeros(len);
        self.host.receives.push_back(Ok(buffer));
        buffer
    }

    fn buffer(&self, n: usize) -> &[u8] {
        self.host.memory.get(self.host.sends[n].1)
    }

    fn feed(&mut self, packets: &[Run]) -> Vec<Run> {
        for packet in packets {
            self.receive(packet, &vec![0xa5; packet.len as usize]);
        }
        self.output()
    }

    fn answers(&mut self, packets: &[Run]) -> Vec<(Psn, Syndrome)> {
        let answer = |run: Run| match run.body {
            Body::Ack(syndrome, _) => (run.psn, syndrome),
            other => panic!("{other:?} is no ACK or NAK"),
        };
        self.feed(packets).into_iter().map(answer).collect()
    }

    fn wait(&mut self, nanos: u64) -> Vec<u32> {
        self.advance_to(self.host.now.after(nanos));
        psns(&self.output())
    }
}

/// Posts a SEND of each length, and sends them.
pub fn start_sends(qp: &mut Qp, lens: &[u32]) {
    for &len in lens {
        qp.send(SEND, len);
    }
    qp.output();
}

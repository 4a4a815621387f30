// SPDX-License-Identifier: GPL-2.0

//! The newest READs and atomics: what is still to be sent for each, and what a duplicate gets.

use super::Response;
use crate::prelude::*;
use core::{
    mem,
    ops::DerefMut, //
};

/// What a reply says.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Answer {
    /// The part of a READ's data that is still to be sent.
    Data(Span),
    /// The value that an atomic found.
    Value(u64),
    /// That a FLUSH or an ATOMIC WRITE is done.
    #[default]
    Done,
}

/// What a responder remembers of one READ or atomic. The default is an unused slot.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reply {
    answer: Answer,
    psn: Psn,
    /// The PSNs that the request took.
    psns: u32,
    msn: Msn,
    /// The PSN to send next, while `pending`.
    next: Psn,
    /// Some of the reply is still to be sent.
    pending: bool,
    /// The next packet starts a response.
    first: bool,
    /// The reply has never been sent to its end, so the peer surely still waits for it.
    owed: bool,
}

/// A ring of replies, in which each new one takes the place of the oldest.
#[derive(Debug)]
pub(super) struct Replies<S> {
    slots: S,
    /// The slot of the oldest reply.
    oldest: usize,
    /// Only this many of the newest replies can be pending.
    reach: usize,
}

impl<S: DerefMut<Target = [Reply]>> Replies<S> {
    pub(super) fn new(slots: S) -> Self {
        Self {
            slots,
            oldest: 0,
            reach: 0,
        }
    }

    /// Returns the `age`-th newest reply, counting from 1.
    fn aged(&mut self, age: usize) -> Option<&mut Reply> {
        let len = self.slots.len();
        let index = self.oldest.checked_add(len)?.checked_sub(age)?;
        self.slots.get_mut(index.checked_rem(len)?)
    }

    pub(super) fn resize(&mut self, slots: S) -> S {
        let mut old = mem::replace(self, Self::new(slots));
        let kept = self.slots.len().min(old.slots.len());
        for age in 1..=kept {
            if let (Some(to), Some(from)) = (self.aged(age), old.aged(age)) {
                *to = *from;
            }
        }
        self.reach = old.reach.min(kept);
        old.slots
    }

    pub(super) fn pending(&self) -> u32 {
        self.reach as u32
    }

    pub(super) fn has_room(&self) -> bool {
        self.slots.get(self.oldest).is_some_and(|reply| !reply.owed)
    }

    /// Adds the reply to a new request, and returns the PSNs that it takes.
    pub(super) fn push(&mut self, psn: Psn, msn: Msn, answer: Answer, mtu: Mtu) -> u32 {
        let psns = match answer {
            Answer::Data(source) => mtu.packets(source.len),
            Answer::Value(_) | Answer::Done => 1,
        };
        let len = self.slots.len();
        self.oldest = self.oldest.saturating_add(1).checked_rem(len).unwrap_or(0);
        self.reach = self.reach.saturating_add(1).min(len);
        if let Some(slot) = self.aged(1) {
            *slot = Reply {
                answer,
                psn,
                psns,
                msn,
                next: psn,
                pending: true,
                first: true,
                owed: true,
            };
        }
        psns
    }

    /// Sends the newest reply that covers `psn` again from there, if `restart` agrees.
    ///
    /// A request from within a READ is no mere copy of the original: the peer has gone back, and
    /// will ask for the later replies again too. What is left of those would only stand in the
    /// way, or look like another gap.
    fn restart(&mut self, psn: Psn, restart: impl FnOnce(&mut Reply, u32) -> bool) -> bool {
        for age in 1..=self.slots.len() {
            let Some(reply) = self.aged(age) else { break };
            let left = reply.psns.saturating_sub(psn.since(reply.psn));
            if left == 0 {
                continue;
            }
            if !restart(reply, left) {
                break;
            }
            (reply.next, reply.pending, reply.first) = (psn, true, true);
            let cancelled = if psn == reply.psn { 0..0 } else { 1..age };
            self.reach = self.reach.max(age);
            for later in cancelled {
                if let Some(reply) = self.aged(later) {
                    reply.pending = false;
                }
            }
            return true;
        }
        false
    }

    /// Answers a duplicate READ, which may start inside the original. Returns whether it fits one.
    pub(super) fn reread(&mut self, psn: Psn, source: Span, mtu: Mtu) -> bool {
        self.restart(psn, |reply, left| {
            let fits = matches!(reply.answer, Answer::Data(_)) && mtu.packets(source.len) <= left;
            if fits {
                reply.answer = Answer::Data(source);
            }
            fits
        })
    }

    /// Answers any other duplicate with the saved result. Returns whether there is one.
    pub(super) fn replay(&mut self, psn: Psn) -> bool {
        self.restart(psn, |reply, _| !matches!(reply.answer, Answer::Data(_)))
    }

    /// Returns the oldest pending reply.
    fn current(&mut self) -> Option<&mut Reply> {
        while self.reach > 0 {
            if self.aged(self.reach)?.pending {
                return self.aged(self.reach);
            }
            self.reach = self.reach.saturating_sub(1);
        }
        None
    }

    /// Returns whether READ data is the next to send.
    pub(super) fn is_reading(&mut self) -> bool {
        (self.current()).is_some_and(|reply| matches!(reply.answer, Answer::Data(_)))
    }

    pub(super) fn poll(&mut self, packets: u32, mtu: Mtu) -> Option<Response> {
        let reply = self.current()?;
        let mut run = Run::only(reply.next, Body::ReadResponse(reply.msn));
        let mut source = Span::default();
        match reply.answer {
            Answer::Data(rest) => {
                run.packets = mtu.packets(rest.len).min(packets.max(1));
                source = rest.take(mtu.span(run.packets));
                run.len = source.len;
                run.first = reply.first;
                run.last = source.len == rest.len;
            }
            Answer::Value(value) => run.body = Body::AtomicAck(value, reply.msn),
            Answer::Done => {}
        }
        Some(Response { run, source })
    }

    pub(super) fn sent(&mut self, packets: u32, mtu: Mtu) {
        let Some(reply) = self.current() else { return };
        reply.first = false;
        reply.next = reply.next.advance(packets);
        reply.pending = match &mut reply.answer {
            Answer::Data(rest) => {
                *rest = rest.skip(mtu.span(packets));
                rest.len > 0
            }
            Answer::Value(_) | Answer::Done => false,
        };
        reply.owed &= reply.pending;
    }

    /// Gives up the oldest pending reply if it only answers a duplicate. Returns whether it did.
    pub(super) fn abandon_replay(&mut self) -> bool {
        let replay = self.current().filter(|reply| !reply.owed);
        replay.map(|reply| reply.pending = false).is_some()
    }

    pub(super) fn abandon_all(&mut self) {
        self.reach = 0;
    }
}

// SPDX-License-Identifier: GPL-2.0

//! A QP's line in the debugfs file `qps`.

use super::{
    sending::Stop,
    Qp,
    State, //
};
use kernel::{
    seq_file::SeqFile,
    seq_print, //
};
use roxe_kernel::sync::Bh;
use roxe_proto::{
    requester::Wait,
    run::Service, //
};

fn waiting_for(stop: Stop) -> &'static str {
    match stop {
        Stop::Worker => "worker",
        Stop::Page => "page",
        Stop::Netdev => "netdev",
        Stop::Requester(Wait::Idle | Wait::Failed) => "nothing",
        Stop::Requester(Wait::Response) => "response",
        Stop::Requester(Wait::Window) => "window",
        Stop::Requester(Wait::ReadDepth) => "read_depth",
        Stop::Requester(Wait::Fence) => "fence",
        Stop::Requester(Wait::Rnr) => "rnr",
        Stop::Requester(Wait::Drain) => "drain",
    }
}

impl Qp {
    pub(crate) fn describe(&self, out: &SeqFile) {
        let bh = Bh::disable();
        let (send, recv) = (self.send.lock(&bh), self.recv.lock(&bh));
        let (requester, expected) = (send.requester.snapshot(), recv.responder.expected());
        let (sends, stop) = (self.sq.posted_since(send.requester.oldest()), send.stop);
        let peer = send.path.map_or(0, |path| path.qp.get());
        drop((recv, send));

        let service = match self.service {
            Service::Rc => "RC",
            Service::Uc => "UC",
            Service::Ud => "UD",
        };
        let state = match self.state() {
            State::Reset => "RESET",
            State::Init => "INIT",
            State::Rtr => "RTR",
            State::Rts => "RTS",
            State::Sqd => "SQD",
            State::Sqe => "SQE",
            State::Err => "ERR",
        };
        seq_print!(
            out,
            "qp={} type={service} state={state} peer={peer} sq_psn={} unacked_psn={} rq_psn={} \
             sq={sends}/{} rq={}/{} retries={} rnr_retries={} window={} waiting={}\n",
            self.number.get(),
            requester.frontier.get(),
            requester.acked.get(),
            expected.get(),
            self.sq.shape.capacity,
            self.rq.len(),
            self.rq.shape().capacity,
            requester.retries,
            requester.rnr_retries,
            requester.window,
            waiting_for(stop)
        );
    }
}

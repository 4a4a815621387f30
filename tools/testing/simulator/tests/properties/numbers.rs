// SPDX-License-Identifier: GPL-2.0

//! PSNs, MTUs, timers and key bounds.

use crate::for_seeds;
use roxe_proto::time;
use roxe_simulator::prelude::*;

#[test]
fn psns_compare_by_their_sign_extended_difference() {
    for_seeds(20_000, |rng| {
        let base = rng.bits() as u32;
        let any = rng.between(0, 0xff_ffff);
        let step = rng.pick(&[any, any, 0, 1, Psn::HALF - 1, Psn::HALF, 0xff_ffff]);
        let (a, b) = (Psn::new(base), Psn::new(base).advance(step));
        assert_eq!(
            u64::from(b.get()),
            (u64::from(base) + u64::from(step)) % (1 << 24)
        );
        assert_eq!(b.since(a), step);
        assert_eq!(
            b.is_behind(a),
            (b.get().wrapping_sub(a.get()) << 8) as i32 <= -1
        );
        assert_eq!(b.advance(1).previous(), b);
    });
    assert_eq!(Psn::new(0).previous().get(), 0xff_ffff);
    assert_eq!(Msn::new(0xff_ffff).next().get(), 0);
}

#[test]
fn message_takes_the_fewest_packets_that_hold_it() {
    for_seeds(10_000, |rng| {
        let code = rng.between(1, 5);
        let mtu = Mtu::from_code(code).unwrap();
        let len = rng.between(0, 1 << 31) >> rng.between(0, 31);
        assert_eq!((mtu.code(), mtu.bytes()), (code, 128 << code));
        assert_eq!(mtu.packets(len), len.div_ceil(mtu.bytes()).max(1));
    });
    assert_eq!([0, 6, 257].map(Mtu::from_code), [None; 3]);
}

#[test]
fn rnr_waits_are_those_of_the_specification() {
    let micros: [u64; 32] = [
        655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1_280, 1_920, 2_560,
        3_840, 5_120, 7_680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880,
        163_840, 245_760, 327_680, 491_520,
    ];
    for (code, micros) in (0..).zip(micros) {
        assert_eq!(time::rnr_wait(code), micros * 1000, "code {code}");
    }
}

#[test]
fn grant_admits_exactly_the_ranges_inside_it() {
    for_seeds(20_000, |rng| {
        let mut near_zero = || u64::from(rng.between(0, 12)).wrapping_sub(4);
        let [base, size, addr, len] = [(); 4].map(|()| near_zero());
        let grant = Grant {
            key: KEY.into(),
            base,
            len: size,
            access: Access::REMOTE_READ,
        };
        let end = |start: u64, len: u64| u128::from(start) + u128::from(len);
        let inside = addr >= base && end(addr, len) <= end(base, size);
        let admit = |key, need| grant.admit(key, addr, len, need);
        assert_eq!(
            admit(KEY.into(), Access::REMOTE_READ).ok(),
            inside.then(|| addr - base)
        );
        assert_eq!(
            admit(BAD_KEY.into(), Access::REMOTE_READ),
            Err(Reason::UnknownKey)
        );
        assert_eq!(admit(KEY.into(), Access::REMOTE), Err(Reason::NoRights));
    });
}

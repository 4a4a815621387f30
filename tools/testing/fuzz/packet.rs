// SPDX-License-Identifier: GPL-2.0

#![no_main]

use roxe_simulator::fuzz;

/// Puts IPv4 and UDP headers before `payload`. A fuzzer rarely finds lengths that agree.
fn datagram(payload: &[u8]) -> Vec<u8> {
    let len = |headers: usize| ((headers + payload.len()) as u16).to_be_bytes();
    let ip = [0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1, 192, 0, 2, 2];
    let (port, none) = (4791u16.to_be_bytes(), [0; 2]);
    let udp = [port, port, len(8), none].concat();
    [&[0x45, 0][..], &len(28), &ip, &udp, payload].concat()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    fuzz::packet(data);
    fuzz::packet(&datagram(data));
});

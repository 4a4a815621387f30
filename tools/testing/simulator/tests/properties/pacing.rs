// SPDX-License-Identifier: GPL-2.0

//! The law of doorbell pacing.

use crate::for_seeds;
use roxe_proto::pacing::*;
use roxe_simulator::rng::Rng;

const FLOODED: Load = Load {
    occupancy: 1000,
    own: 1000,
    busy_owners: 1,
};

/// Sets something to any value. A refusal must change nothing.
fn tune(law: &mut Law, rng: &mut Rng) {
    use Setting::*;

    let setting = rng.pick(&[
        Enabled,
        Threshold,
        Alarm,
        IdleProbability,
        MaxPauseUs,
        PeriodMs,
    ]);
    let value = rng.bits() as u32 >> rng.between(8, 31);
    let before = *law;
    match law.set(setting, value) {
        Ok(()) => assert_eq!(law.get(setting), value),
        Err(range) => assert!(*law == before && !range.contains(&value)),
    }
    assert!(law.get(Threshold) < law.get(Alarm));
}

#[test]
fn every_episode_has_one_monitor_and_ends_at_idle() {
    for_seeds(2000, |rng| {
        let mut law = Law::default();
        let (mut check_queued, mut monitoring) = (false, false);
        for _ in 0..100 {
            let occupancy = rng.between(0, 1000).into();
            match rng.between(0, 3) {
                0 => tune(&mut law, rng),
                1 => {
                    let due = !check_queued && occupancy > law.get(Setting::Alarm).into();
                    assert_eq!(law.alert(occupancy), due);
                    check_queued |= due;
                }
                2 if check_queued => {
                    assert_eq!(law.check(), !monitoring);
                    (check_queued, monitoring) = (false, true);
                }
                3 if monitoring => monitoring = law.tick(occupancy) == Tick::Again,
                _ => {}
            }
            let idle = law.get(Setting::IdleProbability);
            assert!((idle..=CERTAIN).contains(&law.probability()));
        }
        if check_queued {
            law.check();
        }
        assert!((0..100).any(|_| law.tick(0) == Tick::Complete));
        assert_eq!(law.probability(), law.get(Setting::IdleProbability));
    });
}

#[test]
fn alerts_raise_the_probability_and_only_calm_lowers_it() {
    let mut law = Law::default();
    assert!(!law.alert(500));
    for raised in [8 * 127, 16 * 127] {
        assert!(law.alert(501));
        assert_eq!(law.probability(), CERTAIN);
        law.check();
        assert_eq!((law.tick(251), law.probability()), (Tick::Again, raised));
    }
    assert_eq!((law.tick(250), law.probability()), (Tick::Again, 14 * 127));
}

#[test]
fn probability_is_the_share_of_dice_that_pause() {
    let mut law = Law::default();
    let pausing = |law: &Law| (0..CERTAIN).filter(|&n| law.pauses(FLOODED, || n)).count() as u32;
    assert_eq!(pausing(&law), 127);
    law.alert(1000);
    assert_eq!(pausing(&law), CERTAIN);
    law.set(Setting::Enabled, 0).unwrap();
    assert_eq!(pausing(&law), 0);
}

#[test]
fn only_an_owner_above_its_share_pauses() {
    for_seeds(10_000, |rng| {
        let occupancy = rng.between(0, 500);
        let (own, busy_owners) = (rng.between(0, occupancy), rng.between(1, 8));
        let load = Load {
            occupancy: occupancy.into(),
            own: own.into(),
            busy_owners,
        };
        let expected = occupancy > 250 && f64::from(own) > 250.0 / f64::from(busy_owners);
        assert_eq!(Law::default().pauses(load, || 0), expected);
    });
}

#[test]
fn naps_are_short_and_add_up_to_the_longest_pause() {
    for_seeds(1000, |rng| {
        let mut law = Law::default();
        let longest = rng.between(1, 100_000);
        law.set(Setting::MaxPauseUs, longest).unwrap();
        let mut pause = law.pause();
        let naps = Vec::from_iter((0..100).map_while(|_| pause.nap(rng.bits() as u32)));
        assert_eq!(naps.iter().sum::<u32>(), longest);
        assert!(naps[0] < 128 && naps.iter().all(|nap| *nap < 4096));
    });
}

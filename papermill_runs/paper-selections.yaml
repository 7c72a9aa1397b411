# Table 15 and Figure 4: 36 selections and the unfiltered run. A combined run trains on the union of the matching open-source and synthetic selections.
# The thresholds that the paper prints for combined and top-N runs are weighted means of the results, not settings.
# N is assumed, from Table 4: 1.5M from English, and 1M in any other direction.
extends: paper
description: How much data, from which source, at which threshold?
evaluate: {groups: [africa-iid]}

sweep:
  unfiltered:
    labels: {source: open-source, configuration: unfiltered}
    train_on: [open-source]
    mixes: {open-source: {select: {by: none, top: null, rules: [], bidirectional: false}}}

  open-source-threshold-1:
    labels: {source: open-source, configuration: threshold, level: 1}
    train_on: [open-source]
    mixes: {open-source: &ot1 {select: {threshold: -0.5, <<: &t {top: null, rules: [], bidirectional: false}}}}
  synthetic-threshold-1:
    labels: {source: synthetic, configuration: threshold, level: 1}
    train_on: [synthetic]
    mixes: {synthetic: &st1 {select: {threshold: 0.68, <<: *t}}}
  combined-threshold-1:
    labels: {source: combined, configuration: threshold, level: 1}
    train_on: [open-source, synthetic]
    mixes: {open-source: *ot1, synthetic: *st1}

  open-source-threshold-2:
    labels: {source: open-source, configuration: threshold, level: 2}
    train_on: [open-source]
    mixes: {open-source: &ot2 {select: {threshold: 0, <<: *t}}}
  synthetic-threshold-2:
    labels: {source: synthetic, configuration: threshold, level: 2}
    train_on: [synthetic]
    mixes: {synthetic: &st2 {select: {threshold: 0.93, <<: *t}}}
  combined-threshold-2:
    labels: {source: combined, configuration: threshold, level: 2}
    train_on: [open-source, synthetic]
    mixes: {open-source: *ot2, synthetic: *st2}

  open-source-threshold-3:
    labels: {source: open-source, configuration: threshold, level: 3}
    train_on: [open-source]
    mixes: {open-source: &ot3 {select: {threshold: 0.5, <<: *t}}}
  synthetic-threshold-3:
    labels: {source: synthetic, configuration: threshold, level: 3}
    train_on: [synthetic]
    mixes: {synthetic: &st3 {select: {threshold: 1.19, <<: *t}}}
  combined-threshold-3:
    labels: {source: combined, configuration: threshold, level: 3}
    train_on: [open-source, synthetic]
    mixes: {open-source: *ot3, synthetic: *st3}

  open-source-top-1:
    labels: {source: open-source, configuration: top, level: 1}
    train_on: [open-source]
    mixes: {open-source: &on1 {select: {threshold: -0.5, <<: &n {top: 1_000_000, rules: [{src: eng, top: 1_500_000}], bidirectional: false}}}}
  synthetic-top-1:
    labels: {source: synthetic, configuration: top, level: 1}
    train_on: [synthetic]
    mixes: {synthetic: &sn1 {select: {threshold: 0.68, <<: *n}}}
  combined-top-1:
    labels: {source: combined, configuration: top, level: 1}
    train_on: [open-source, synthetic]
    mixes: {open-source: *on1, synthetic: *sn1}

  open-source-top-2:
    labels: {source: open-source, configuration: top, level: 2}
    train_on: [open-source]
    mixes: {open-source: &on2 {select: {threshold: 0, <<: *n}}}
  synthetic-top-2:
    labels: {source: synthetic, configuration: top, level: 2}
    train_on: [synthetic]
    mixes: {synthetic: &sn2 {select: {threshold: 0.93, <<: *n}}}
  combined-top-2:
    labels: {source: combined, configuration: top, level: 2}
    train_on: [open-source, synthetic]
    mixes: {open-source: *on2, synthetic: *sn2}

  open-source-top-3:
    labels: {source: open-source, configuration: top, level: 3}
    train_on: [open-source]
    mixes: {open-source: &on3 {select: {threshold: 0.5, <<: *n}}}
  synthetic-top-3:
    labels: {source: synthetic, configuration: top, level: 3}
    train_on: [synthetic]
    mixes: {synthetic: &sn3 {select: {threshold: 1.19, <<: *n}}}
  combined-top-3:
    labels: {source: combined, configuration: top, level: 3}
    train_on: [open-source, synthetic]
    mixes: {open-source: *on3, synthetic: *sn3}

  open-source-bidirectional-1:
    labels: {source: open-source, configuration: bidirectional, level: 1}
    train_on: [open-source]
    mixes: {open-source: &ob1 {select: {threshold: -0.5, <<: &b {top: null, rules: [], bidirectional: true}}}}
  synthetic-bidirectional-1:
    labels: {source: synthetic, configuration: bidirectional, level: 1}
    train_on: [synthetic]
    mixes: {synthetic: &sb1 {select: {threshold: 0.68, <<: *b}}}
  combined-bidirectional-1:
    labels: {source: combined, configuration: bidirectional, level: 1}
    train_on: [open-source, synthetic]
    mixes: {open-source: *ob1, synthetic: *sb1}

  open-source-bidirectional-2:
    labels: {source: open-source, configuration: bidirectional, level: 2}
    train_on: [open-source]
    mixes: {open-source: &ob2 {select: {threshold: 0, <<: *b}}}
  synthetic-bidirectional-2:
    labels: {source: synthetic, configuration: bidirectional, level: 2}
    train_on: [synthetic]
    mixes: {synthetic: &sb2 {select: {threshold: 0.93, <<: *b}}}
  combined-bidirectional-2:
    labels: {source: combined, configuration: bidirectional, level: 2}
    train_on: [open-source, synthetic]
    mixes: {open-source: *ob2, synthetic: *sb2}

  open-source-bidirectional-3:
    labels: {source: open-source, configuration: bidirectional, level: 3}
    train_on: [open-source]
    mixes: {open-source: &ob3 {select: {threshold: 0.5, <<: *b}}}
  synthetic-bidirectional-3:
    labels: {source: synthetic, configuration: bidirectional, level: 3}
    train_on: [synthetic]
    mixes: {synthetic: &sb3 {select: {threshold: 1.19, <<: *b}}}
  combined-bidirectional-3:
    labels: {source: combined, configuration: bidirectional, level: 3}
    train_on: [open-source, synthetic]
    mixes: {open-source: *ob3, synthetic: *sb3}

  open-source-top+bidirectional-1:
    labels: {source: open-source, configuration: top+bidirectional, level: 1}
    train_on: [open-source]
    mixes: {open-source: &onb1 {select: {threshold: -0.5, <<: &nb {top: 1_000_000, rules: [{src: eng, top: 1_500_000}], bidirectional: true}}}}
  synthetic-top+bidirectional-1:
    labels: {source: synthetic, configuration: top+bidirectional, level: 1}
    train_on: [synthetic]
    mixes: {synthetic: &snb1 {select: {threshold: 0.68, <<: *nb}}}
  combined-top+bidirectional-1:
    labels: {source: combined, configuration: top+bidirectional, level: 1}
    train_on: [open-source, synthetic]
    mixes: {open-source: *onb1, synthetic: *snb1}

  open-source-top+bidirectional-2:
    labels: {source: open-source, configuration: top+bidirectional, level: 2}
    train_on: [open-source]
    mixes: {open-source: &onb2 {select: {threshold: 0, <<: *nb}}}
  synthetic-top+bidirectional-2:
    labels: {source: synthetic, configuration: top+bidirectional, level: 2}
    train_on: [synthetic]
    mixes: {synthetic: &snb2 {select: {threshold: 0.93, <<: *nb}}}
  combined-top+bidirectional-2:
    labels: {source: combined, configuration: top+bidirectional, level: 2}
    train_on: [open-source, synthetic]
    mixes: {open-source: *onb2, synthetic: *snb2}

  open-source-top+bidirectional-3:
    labels: {source: open-source, configuration: top+bidirectional, level: 3}
    train_on: [open-source]
    mixes: {open-source: &onb3 {select: {threshold: 0.5, <<: *nb}}}
  synthetic-top+bidirectional-3:
    labels: {source: synthetic, configuration: top+bidirectional, level: 3}
    train_on: [synthetic]
    mixes: {synthetic: &snb3 {select: {threshold: 1.19, <<: *nb}}}
  combined-top+bidirectional-3:
    labels: {source: combined, configuration: top+bidirectional, level: 3}
    train_on: [open-source, synthetic]
    mixes: {open-source: *onb3, synthetic: *snb3}

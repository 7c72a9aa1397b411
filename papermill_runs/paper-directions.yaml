# Table 2. The selection is assumed to be that of Table 1, and the aligned variant is the same run as its z variant.
extends: paper-estimators
description: Should a pair be scored in its training direction, in the other one, or in both?

sweep:
  aligned: {labels: {strategy: aligned}, mixes: {synthetic: {select: {strategy: aligned}}}}
  mean: {labels: {strategy: mean}, mixes: {synthetic: {select: {strategy: mean}}}}
  reversed: {labels: {strategy: reversed}, mixes: {synthetic: {select: {strategy: reversed}}}}

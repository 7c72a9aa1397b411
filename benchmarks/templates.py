"""Seeded templated pairs, which are the worst case of near deduplication."""

import numpy as np
import polars as pl

TEMPLATES = {  # `{name}` is a field of `generate_fields`
    "transfer": (
        "Your transfer {digits10} of {digits4} shillings was received.",
        "Uhamisho wako {digits10} wa shilingi {digits4} umepokelewa.",
    ),
    "identical": (
        "Your order has been sent and should arrive at the shop within three working days, order number {row}",
        "Oda yako imetumwa na inatarajiwa kufika dukani ndani ya siku tatu za kazi, tafadhali subiri ujumbe wetu",
    ),
    "receipt": (
        "{code} Confirmed. Ksh{digits4} sent to {name} 07{digits8} on {day}/{month}/24. Thank you for your custom.",
        "{code} Imethibitishwa. Ksh{digits4} imetumwa kwa {name} 07{digits8} tarehe {day}/{month}/24. Asante.",
    ),
    "weather": (
        "On {day} / {month} {town} has {slot1} degrees, wind of {slot2} km and {slot3} mm of rain at {hour} hours.",
        "Tarehe {day} / {month} {town} ina nyuzi {slot1}, upepo wa km {slot2} na mvua mm {slot3} saa {hour}.",
    ),
    "variable_length": (
        "Please enter the verification code {digits_variable} to sign in to your account.",
        "Tafadhali weka nambari ya uthibitisho ili kuingia kwenye akaunti yako.",
    ),
}


def generate_fields(row_count: int, rng: np.random.Generator) -> pl.DataFrame:
    def sample_integers(low: int, high: int) -> pl.Series:
        return pl.Series(rng.integers(low, high, row_count)).cast(pl.String)

    def sample_words(vocabulary_size: int) -> pl.Series:
        letters = np.random.default_rng(vocabulary_size).choice(list("abdeghikmnorstuwyz"), (vocabulary_size, 7))
        return pl.Series(["".join(word).title() for word in letters]).gather(
            rng.integers(vocabulary_size, size=row_count)
        )

    fields = {f"digits{length}": sample_integers(10 ** (length - 1), 10**length) for length in (4, 8, 10)}
    fields |= {f"slot{index}": sample_integers(100 * index, 100 * index + 40) for index in (1, 2, 3)}
    fields |= {"day": sample_integers(1, 29), "month": sample_integers(1, 13), "hour": sample_integers(0, 24)}
    fields |= {"name": sample_words(2000), "town": sample_words(50), "digits18": sample_integers(10**17, 10**18)}
    letters = rng.choice(np.frombuffer(b"ABCDEFGHJKLMNPQRSTUVWXYZ0123456789", np.uint8), (row_count, 10))
    return pl.DataFrame(fields).with_columns(
        code=pl.Series(letters.view("S10").ravel()).cast(pl.String),
        digits_variable=(pl.col("digits18") + pl.col("digits10")).str.head(pl.Series(rng.integers(6, 29, row_count))),
    )


def generate_pairs(template: str, row_count: int, start: int = 0) -> pl.DataFrame:
    """`row_count` pairs of `template`, with `place` from `start`, which is also the seed."""
    fields = generate_fields(row_count, np.random.default_rng(start)).with_row_index("row", start)
    src, tgt = map(pl.format, TEMPLATES[template])
    return fields.select(place="row", src=src, tgt=tgt)

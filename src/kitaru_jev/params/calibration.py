"""The record that `calibrate --out` adds to params: what each question's thresholds were calibrated on."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, StringConstraints

from kitaru_jev.params.validation import NonBlankText, ParamsModel, Proportion

DIGEST_LENGTH = 12
_Digest = Annotated[str, StringConstraints(pattern=f"^[0-9a-f]{{{DIGEST_LENGTH}}}$")]
_ErrorLimit = Annotated[float, Field(ge=1e-6, lt=1)]
_Base64 = Annotated[str, StringConstraints(pattern=r"^([A-Za-z0-9_-]{4})+$")]


class CalibrationRecord(ParamsModel):
    """What one question's thresholds were calibrated on. It is never sent to jev."""

    model: NonBlankText = Field(description="The model that answered.")
    wording: _Digest = Field(description="The digest of the question and its applies_when condition.")
    state_options: _Digest = Field(description="The digest of the params that determine the state.")
    thresholds: dict[str, Proportion] = Field(description="The chosen thresholds, and the condition's.")
    max_false_pass: _ErrorLimit = Field(description="The limit on the false-pass rate.")
    max_false_fail: _ErrorLimit = Field(description="The limit on the false-fail rate.")
    labelled_fail: NonNegativeInt = Field(description="The number of cases that bounded the false-pass rate.")
    labelled_pass: NonNegativeInt = Field(description="The number of cases that bounded the false-fail rate.")
    # Excluded from dumps, because it grows with the labels and every row stores its params.
    label_filter: _Base64 | None = Field(
        None, exclude=True, description="A Bloom filter of the labelled sessions, which cannot confirm the limits."
    )

    def dump_with_filter(self) -> dict[str, object]:
        return self.dump_explicit_fields() | ({"label_filter": self.label_filter} if self.label_filter else {})

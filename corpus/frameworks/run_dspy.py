# /// script
# dependencies = [
#   "dspy",
#   "openinference-instrumentation-dspy",
#   "braintrust", "pytest",  # Braintrust's in-memory login imports pytest
#   "logfire",
#   "mlflow-skinny", "alembic",  # for MLflow's SQLite store
# ]
# ///
"""DSPy's ReAct, which answers through its own `submit` tool. The system prompt is the signature's instructions."""

import dspy
from recorders import RECORDER, record_traces
from scenario import MODEL, REQUEST, SYSTEM_PROMPT, TOOLS

with record_traces():
    match RECORDER:
        case "phoenix":
            from openinference.instrumentation.dspy import DSPyInstrumentor

            DSPyInstrumentor().instrument()
        case "mlflow":
            import mlflow

            mlflow.dspy.autolog()
        case "logfire":
            import logfire

            logfire.instrument_dspy()
    dspy.configure(lm=dspy.LM(f"openai/{MODEL}", cache=False))
    dspy.ReAct(dspy.Signature("request -> answer", SYSTEM_PROMPT), tools=TOOLS)(request=REQUEST)

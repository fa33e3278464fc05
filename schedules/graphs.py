"""The graphs of a compile as text, pass by pass."""

from dscc.compiler.capture.collector import uncollected
from dscc.compiler.ir.printer import graph_text
from dscc.runtime.spec.plan import Plan
from dscc.schedules.build import lower
from dscc.schedules.pass_manager import Options, Unit
from dscc.schedules.pass_order import graphs_of
from dscc.schedules.schedule import Schedule


@uncollected()
def graph_texts(schedule: Schedule, plan: Plan, options: Options) -> tuple[dict[str, str], str]:
    """The training graphs after each pass that runs, by its name, and the source that they end in."""
    texts = {}

    def record(name: str, unit: Unit) -> None:
        sections = (f"## {title}\n{graph_text(graph)}" for title, graph in graphs_of(unit).items())
        texts[name] = "\n".join(sections)

    lowered = lower(schedule, schedule.traced.training, plan, options, record)
    return texts, lowered.emitted.source

"""A shop's support agent. Each attempt has its own SQLite database, and the grader checks its final state."""

import sqlite3
from contextlib import closing
from pathlib import Path

from smolagents import ToolCallingAgent, tool

from distill_pipeline.errors import ExpectedToolError

SEED_SCRIPT = Path(__file__).parent / "shop.sql"
REFUND_DAYS = 30

SYSTEM_PROMPT = """\
You are the support agent of a kitchenware shop. Use the tools to look up and change orders.
Ask for the order number if the customer has not given it. Change only what the customer asks for.
Whatever you want to tell or ask the customer, pass it to final_answer. Never claim a change that you did not make."""


def create_environment(task, context):
    """Yield the attempt's own copy of the shop."""
    # smolagents runs parallel tool calls in threads.
    with closing(sqlite3.connect(context.work_directory / "shop.sqlite", check_same_thread=False)) as database:
        database.row_factory = sqlite3.Row
        database.executescript(SEED_SCRIPT.read_text())
        yield database


def build_agent(model, task, context):
    database = context.environment

    def find_order(order_id):
        order = database.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()
        if order is None:
            raise ExpectedToolError(f"There is no order {order_id}.")
        return dict(order)

    def set_status(order_id, status):
        database.execute("UPDATE orders SET status = ? WHERE id = ?", [status, order_id])
        return f"Order {order_id} is {status}."

    @tool
    def get_order(order_id: int) -> dict:
        """Returns an order's customer, item, status and age in days.

        Args:
            order_id: The order number.
        """
        return find_order(order_id)

    @tool
    def refund_order(order_id: int) -> str:
        """Refunds a delivered order.

        Args:
            order_id: The order number.
        """
        order = find_order(order_id)
        if order["status"] != "delivered":
            raise ExpectedToolError(f"Order {order_id} is {order['status']}, so it cannot be refunded.")
        if order["age_days"] > REFUND_DAYS:
            raise ExpectedToolError(f"Order {order_id} is older than {REFUND_DAYS} days.")
        return set_status(order_id, "refunded")

    @tool
    def cancel_order(order_id: int) -> str:
        """Cancels an order that has not been shipped.

        Args:
            order_id: The order number.
        """
        if (status := find_order(order_id)["status"]) != "pending":
            raise ExpectedToolError(f"Order {order_id} is {status}, so it cannot be cancelled.")
        return set_status(order_id, "cancelled")

    agent = ToolCallingAgent([get_order, refund_order, cancel_order], model, max_steps=6)
    agent.prompt_templates["system_prompt"] = SYSTEM_PROMPT
    return agent


def grade(task, answer, context):
    """Pass if the task's order has the `expected` status."""
    statuses = dict(context.environment.execute("SELECT id, status FROM orders").fetchall())
    status = statuses[int(task["order_id"])]
    return status == task.expected, f"The order is {status}."

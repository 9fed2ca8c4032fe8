"""The tools of a support agent. Each trial has its own copy of the orders, in `state`."""


def get_order(order_id: str, state: dict) -> dict:
    """Look up an order's item, status and age in days."""
    if order_id not in state:
        raise LookupError(f"there is no order {order_id}")
    return state[order_id]


def refund_order(order_id: str, state: dict) -> str:
    """Refund an order in full."""
    order = get_order(order_id, state)
    if order["status"] == "refunded":
        raise ValueError("this order has already been refunded")
    order["status"] = "refunded"
    return f"Refunded {order_id}."

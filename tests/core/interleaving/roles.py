"""The parts that threads play in a scenario."""


def holder(world, end):
    """Add a thread that starts with a lease, and passes it to `end`."""

    @world.thread
    def holder():
        lease = world.acquire()
        world.start()
        end(lease)


def owner(world, action):
    """Add a thread that starts having used the pool, and calls `action`."""

    @world.thread
    def owner():
        world.use()
        world.start()
        action()


def waiter(world, action, name="waiter"):
    """Add a thread that starts queued, inside `action`."""
    world.thread(action, name)


def newcomer(world, action, name="newcomer"):
    def body():
        world.start()
        action()

    world.thread(body, name)

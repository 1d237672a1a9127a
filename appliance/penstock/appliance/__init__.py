"""What the appliance image does at each boot: prepare the host, apply user data, show its state.

A boot with nothing new to apply imports neither pydantic nor libvirt.
"""

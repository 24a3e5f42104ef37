"""Tools and a schema, which several tests ask for."""

PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 22, None]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
VISIT = {
    "name": "visit",
    "parameters": {
        "type": "object",
        "properties": {
            "place": {"$ref": "#/$defs/place"},
            "note": {"type": "string", "description": "Free text."},
            "way": {"type": "string", "enum": ["on foot", "7"]},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "days": {"type": "integer", "minimum": 0, "maximum": 99},
            "alone": {"type": "boolean"},
        },
        "required": ["place", "way", "code", "days"],
        "$defs": {"place": PLACE},
    },
}
REST = {"name": "rest"}
TOOLS = [{"type": "function", "function": each} for each in (VISIT, REST)]
